"""The app under test. It runs in the sandbox, and keeps one session with PostgreSQL open."""

import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer

PSQL = ["psql", "-qAt", "-h", "127.0.0.1", "postgres"]
session = subprocess.Popen(PSQL, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


class Users(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer("")

    def do_POST(self):
        self.answer("insert into users default values;")

    def do_DELETE(self):
        self.answer("truncate users;")

    def answer(self, change):
        print(change, "select count(*) from users;", file=session.stdin, flush=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(session.stdout.readline().encode())


HTTPServer(("127.0.0.1", 8000), Users).serve_forever()
