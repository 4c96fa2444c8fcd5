"""A web server of the tests' own, on loopback."""

import contextlib
import http.server
import threading


class Site:
    """Serves `pages`, which maps a path to its bytes or to a function that takes the handler.

    `seen` lists the path and headers of each request.
    """

    def __init__(self, pages):
        self.seen = seen = []
        self.closing = threading.Event()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                seen.append((self.path, self.headers))
                page = pages.get(self.path)
                with contextlib.suppress(ConnectionError):
                    if callable(page):
                        page(self)
                    else:
                        self.reply(200 if page else 404, page or b"")

            def reply(self, status, content=b"", **headers):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(content)

            def log_message(self, *arguments):
                pass

        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self.server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *details):
        self.closing.set()
        self.server.shutdown()
        self.server.server_close()
