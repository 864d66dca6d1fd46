# The master's exit code is the verdict, so neither Job is retried.
apiVersion: batch/v1
kind: Job
metadata:
  name: injflood-master
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 1200
  template:
    metadata:
      labels: {app: injflood, role: master}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9646"
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: master
          image: injflood
          args: [run, /etc/injflood/plan.toml, --out, /runs/latest, --master, --expect-workers, "2", --expect-workers-max-wait, "300"]
          envFrom:
            - secretRef: {name: injflood}
          ports:
            - {name: workers, containerPort: 5557}
            - {name: meter, containerPort: 9900}
            - {name: metrics, containerPort: 9646}
          volumeMounts:
            - {name: plan, mountPath: /etc/injflood, readOnly: true}
            - {name: runs, mountPath: /runs}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: plan
          configMap: {name: injflood-plan}
        - name: runs
          persistentVolumeClaim: {claimName: injflood-runs}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: injflood-worker
spec:
  parallelism: 2 # as many as --expect-workers
  backoffLimit: 0
  activeDeadlineSeconds: 1200
  template:
    metadata:
      labels: {app: injflood, role: worker}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: injflood
          args: [run, --worker, --master-host, injflood-master]
          envFrom:
            - secretRef: {name: injflood}
          resources:
            requests: {cpu: "1", memory: 256Mi} # no CPU limit: throttling would show as schedule lag
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: injflood-master
spec:
  selector: {app: injflood, role: master}
  ports:
    - {name: workers, port: 5557}
    - {name: meter, port: 9900}
    - {name: metrics, port: 9646}
---
# Locust's link has no authentication, and a worker is sent the plan.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: injflood-master
spec:
  podSelector:
    matchLabels: {app: injflood, role: master}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: injflood, role: worker}
      ports: [{port: 5557}]
    - from:
        - podSelector: {}
      ports: [{port: 9900}]
    - from:
        - namespaceSelector: {}
      ports: [{port: 9646}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: injflood-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
