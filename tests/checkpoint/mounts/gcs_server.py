"""As much of GCS's JSON API as gcsfuse uses, in memory, with generations as preconditions.

It prints its port. Any bucket exists. While a bucket has an object named `deny`, that holds a
regular expression, and each write to a name that matches gets a 403.
"""

import base64
import itertools
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from fastcrc import crc32

BUCKETS, UPLOADS, NUMBERS, LOCK = defaultdict(dict), {}, itertools.count(1), threading.Lock()
PATH = re.compile(r".*?/b/([^/]+)/o(?:/([^/]+)(?:/(moveTo|rewriteTo).*/o/([^/]+))?)?")


class RefusalError(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = b"".join(iter(self.read_chunk, b""))
        self.status, self.extra = 200, {}
        try:
            with LOCK:
                answer = self.answer(body)
        except RefusalError as refusal:
            self.status = refusal.args[0]
            answer = {"error": {"code": self.status, "message": "refused"}}
        content = json.dumps(answer).encode() if isinstance(answer, dict) else answer
        self.send_response_only(self.status)
        for name, value in {**self.extra, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def read_chunk(self):
        return self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]

    def answer(self, body):
        address = urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        if match := PATH.fullmatch(address.path):
            self.bucket, name, verb, target = (each and unquote(each) for each in match.groups())
        else:  # a read, by the XML API
            self.bucket, _, name = unquote(address.path[1:]).partition("/")
            verb, query["alt"] = None, "media"
        self.objects = BUCKETS[self.bucket]
        if name is None:
            return self.list(query) if self.command == "GET" else self.upload(query, body)
        resource, content = self.objects.get(name, (None, None))
        wanted = query.get("generation") or query.get("sourceGeneration")
        if resource is None or wanted not in (None, "0", resource["generation"]):
            raise RefusalError(404)
        if verb:
            made = self.store({**resource, "name": target}, content, query)
            if verb == "rewriteTo":
                return {"done": True, "resource": made}
            del self.objects[name]
            return made
        if self.command == "DELETE":
            del self.objects[name]
            return b""
        if self.command == "PATCH":
            resource.setdefault("metadata", {}).update(json.loads(body).get("metadata", {}))
        return self.read(resource, content) if query.get("alt") == "media" else resource

    def read(self, resource, content):
        self.extra["X-Goog-Generation"] = resource["generation"]
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return content
        start = int(wanted[1])
        part = content[start : int(wanted[2] or len(content)) + 1]
        self.status = 206
        self.extra["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return part

    def list(self, query):
        start, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.objects if name.startswith(start)):
            first, slash, rest = name[len(start) :].partition(query.get("delimiter") or "\0")
            if slash:
                folders.add(start + first + slash)
            if not rest:
                items.append(self.objects[name][0])
        return {"items": items, "prefixes": sorted(folders)}

    def upload(self, query, body):
        if "upload_id" in query:
            resource, parts, first_query = UPLOADS[query["upload_id"]]
            parts.append(body)
            if not self.headers["Content-Range"].endswith("/*"):
                return self.store(resource, b"".join(parts), first_query)
            self.extra["X-Http-Status-Code-Override"] = 308
            return b""
        if query["uploadType"] == "resumable":
            UPLOADS[number := str(next(NUMBERS))] = json.loads(body), [], query
            self.extra["Location"] = f"http://{self.headers['Host']}{self.path}&upload_id={number}"
            return b""
        if query["uploadType"] == "media":
            return self.store({"name": query["name"]}, body, query)
        parts = (b"\r\n" + body).split(f"\r\n--{self.headers.get_boundary()}".encode())
        resource, content = (part.partition(b"\r\n\r\n")[2] for part in parts[1:3])
        return self.store(json.loads(resource), content, query)

    def store(self, resource, content, query):
        name = resource["name"]
        if "deny" in self.objects and re.search(self.objects["deny"][1].decode(), name):
            raise RefusalError(403)
        live = self.objects[name][0]["generation"] if name in self.objects else "0"
        if query.get("ifGenerationMatch", live) != live:
            raise RefusalError(412)
        resource |= {
            "bucket": self.bucket,
            "size": str(len(content)),
            "generation": str(next(NUMBERS)),
            "metageneration": "1",
            "crc32c": base64.b64encode(crc32.iscsi(content).to_bytes(4)).decode(),
        }
        self.objects[name] = resource, content
        return resource


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
