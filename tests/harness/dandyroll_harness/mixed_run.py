"""Real traffic through a real gateway, during which one of two backends stops marking and a key is rotated."""

import itertools
import json
import random
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx

from dandyroll_harness.gateway import ensure_key, gateway, write_config, write_tenant
from dandyroll_harness.local_engine import MODEL, local_engine
from dandyroll_harness.processes import wait_until

# acme lists its next key, so that the backends are probed for it before the rotation.
TENANTS = {
    "acme": {"watermark": {"key": "acme-1", "scheme": "dual_key_gumbel"}, "previous_keys": ["acme-2"]},
    "globex": {"watermark": {"key": "globex-1", "scheme": "gumbel"}},
    "initech": {"watermark": {"key": "initech-1", "scheme": "dual_key_gumbel"}},
}

_THINGS = "farm library harbour bakery hospital school museum garden railway theatre orchestra zoo hotel factory market"
_FRAMES = {
    "story": (
        "Write a {} story about {} at a {}.",
        "funny sad gentle strange dark short hopeful",
        "a cat,a thief,a child,a robot,a ghost,an old man,two friends,a storm",
    ),
    "code": (
        "Write a Python function to {} the {} of a {}.",
        "sort count filter validate merge print group",
        "orders,visitors,invoices,employees,prices,bookings,reviews,supplies",
    ),
    "json": (
        "Give only a JSON {} for the {} of a {}.",
        "object array record example document list file",
        "address,staff,prices,opening hours,inventory,budget,events,customers",
    ),
    "answers": (
        "{} {} a {}?",
        "Briefly: Simply: Question: Explain: Help: Advice: Please:",
        "how do I run,who works at,what is,why visit,how do I fund,how do I clean,what can go wrong at,how old is",
    ),
}


def prompts(workload):
    """Each once, since one key gives one prompt the same text."""
    frame, firsts, seconds = _FRAMES[workload]
    every = [frame.format(*parts) for parts in itertools.product(firsts.split(), seconds.split(","), _THINGS.split())]
    return iter(random.Random(0).sample(every, len(every)))


class Ask(NamedTuple):
    tenant: str
    workload: str
    prompt: str
    max_tokens: int
    temperature: float = 0.7


@contextmanager
def forwarder(target):
    """A backend that passes all on to `target`, but without the mark once its `.broken` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            if body and server.broken:
                body = json.dumps({k: v for k, v in json.loads(body).items() if k != "vllm_xargs"})
            reply = client.request(self.command, self.path, content=body, headers={"content-type": "application/json"})
            self.send_response(reply.status_code)
            self.send_header("content-type", reply.headers.get("content-type", "text/plain"))
            self.send_header("content-length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with httpx.Client(base_url=target, timeout=3600) as client, Server(("127.0.0.1", 0), Handler) as server:
        server.broken, server.name = False, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def mixed_run(folder, before, after, redis_url=None):
    """Sends `before`, rotates acme's key and breaks a backend, then sends `after`. Returns that backend's name."""
    tenants = {ask.tenant: TENANTS[ask.tenant] for ask in (*before, *after)}
    ensure_key(folder, "acme-2")
    with ExitStack() as stack:
        engine = stack.enter_context(local_engine(folder / "keys"))
        faulty = stack.enter_context(forwarder(engine))
        backends = [{"url": url, "watermark": "plugin"} for url in (engine, f"http://{faulty.name}")]
        write_config(folder, backends, tenants, redis=redis_url)
        running = stack.enter_context(gateway(folder))
        clients = {name: stack.enter_context(running.client(name, timeout=3600)) for name in tenants}
        pool = stack.enter_context(ThreadPoolExecutor(64))

        def send(ask):
            clients[ask.tenant].chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": ask.prompt}],
                max_tokens=ask.max_tokens,
                temperature=ask.temperature,
                top_p=0.95,
                seed=zlib.crc32(ask.prompt.encode()),
                extra_headers={"x-dandyroll-workload": ask.workload},
            )

        list(pool.map(send, before))
        write_tenant(folder, "acme", watermark=TENANTS["acme"]["watermark"] | {"key": "acme-2"})
        wait_until(lambda: any("reloaded" in line["message"] for line in running.logged()), timeout=120)
        faulty.broken = True
        list(pool.map(send, after))
        running.stop()
    return faulty.name
