# kubectl apply -k examples/kubernetes. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: perf
resources:
  - injflood.yaml
configMapGenerator:
  - name: injflood-plan
    files: [plan.toml]
images:
  - name: injflood
    newName: registry.example.com/injflood # your build of the Dockerfile
    newTag: 0.1.0
