"""Just enough WebDriver BiDi to read a page in an ordinary Firefox, which Playwright cannot drive."""

import json
import subprocess
import time
from contextlib import contextmanager

import pytest

_PREFERENCES = {"network.dns.disabled": True, "dom.ipc.processPrelaunch.enabled": False, "fission.autostart": False}
_TAB = "\ue004"


class Firefox:
    def __init__(self, connection):
        self._connection, self.faults = connection, []
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._context = self._call("browsingContext.create", type="tab")["context"]

    def open(self, path):
        self.faults.clear()
        self._call("browsingContext.navigate", context=self._context, url=path.as_uri(), wait="complete")

    def evaluate(self, expression):
        """A function is called. The result travels as JSON."""
        text = f"Promise.resolve({expression}).then(x => typeof x === 'function' ? x() : x).then(JSON.stringify)"
        answer = self._call("script.evaluate", expression=text, target={"context": self._context}, awaitPromise=True)
        assert answer["type"] == "success", answer
        return json.loads(answer["result"].get("value", "null"))

    def press_tab(self, times):
        keys = [{"type": kind, "value": _TAB} for kind in ("keyDown", "keyUp")] * times
        self._call("input.performActions", context=self._context, actions=[{"type": "key", "id": "k", "actions": keys}])

    def _call(self, method, **parameters):
        self._connection.send(json.dumps({"id": 1, "method": method, "params": parameters}))
        while (message := json.loads(self._connection.recv()))["type"] == "event":
            if message["params"]["level"] in ("error", "warn"):
                self.faults.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


@contextmanager
def started(program, profile):
    websocket = pytest.importorskip("websocket")
    preferences = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(preferences))
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server, deadline = profile / "WebDriverBiDiServer.json", time.monotonic() + 120
            while not (server.exists() and server.stat().st_size):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            address = f"ws://127.0.0.1:{json.loads(server.read_text())['ws_port']}/session"
            yield Firefox(websocket.create_connection(address, 120, suppress_origin=True, http_no_proxy=["127.0.0.1"]))
        finally:
            process.terminate()
