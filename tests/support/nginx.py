"""Real nginx, as an ordinary user, with everything in one folder.

port = free_port()
with nginx(tmp_path, f"server {{ listen 127.0.0.1:{port}; location / {{ return 429; }} }}", port):
    ...
"""

import os
import shutil

from tests.support.servers import serving

_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def nginx(folder, http, port):
    """`http` is the inside of the http block, and `port` one that it listens on."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = " ".join(f'{name}_temp_path "{folder / name}";' for name in _TEMPORARY)
    config = folder / "nginx.conf"
    config.write_text(
        f'daemon off; master_process off; pid "{folder / "nginx.pid"}"; error_log stderr crit;\n'
        f"events {{ worker_connections 4096; }}\nhttp {{ access_log off; {paths}\n{http}\n}}\n"
    )
    program = shutil.which("nginx", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"])) or "nginx"
    return serving([program, "-p", folder, "-c", config], port)
