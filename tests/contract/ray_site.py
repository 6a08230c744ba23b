import threading
import urllib.error
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.contract.site import Site
from tests.ray import lab


class RaySite(Site):
    lease = ("2s", "6s")

    def __enter__(self):
        self._drained = self._proxy = None
        return self

    def __exit__(self, *_):
        if self._proxy:
            self._proxy.shutdown()
            self._proxy.server_close()
        lab.clear_jobs()
        if self._drained:
            lab.revive(self._drained)

    def cluster(self):
        return f'backend = "ray"\nstorage = "{self.folder}/storage"\npoll_interval = "0.5s"'

    def live(self):
        return lab.live_jobs()

    def leftovers(self):
        return [job["submission_id"] for job in lab.jobs()]

    def unplaceable(self):
        return "gpus = 64"

    def lose_a_submit_reply(self):
        self._proxy = ThreadingHTTPServer(("127.0.0.1", 0), _ForgetfulProxy)
        self._proxy.replies_to_lose = 0
        threading.Thread(target=self._proxy.serve_forever, daemon=True).start()
        return {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self._proxy.server_port}"}

    def preempt(self, node):
        self._drained = node
        lab.drain(node)


class _ForgetfulProxy(BaseHTTPRequestHandler):
    """Loses the reply to a submit, and the next one too, so that the submit stays in doubt."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, reply = 200, lab.call(self.path, self.command, body or None)
        except urllib.error.HTTPError as error:
            status, reply = error.code, error.read()
        if (self.command, self.path, status) == ("POST", "/api/jobs/", 200):
            self.server.replies_to_lose = 2
        if self.server.replies_to_lose:
            self.server.replies_to_lose -= 1
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_PUT = do_DELETE = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


SITE = RaySite
