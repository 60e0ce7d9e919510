"""Drives headless Chromium over its DevTools pipe, with no port and no host name to look up."""

import base64
import itertools
import json
import os
import subprocess

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
DRAWN = """new Promise((resolve) => {
  const check = () => (document.body?.dataset.drawn ? resolve() : setTimeout(check, 20));
  check();
})"""


class Browser:
    """One tab. An error in a page's script is raised by the call that is under way."""

    def __init__(self, chromium, profile, width=1280, height=2400):
        flags = [*FLAGS, f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        # Chromium reads descriptor 3, and writes to 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen(
            [*command, chromium, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._ids = itertools.count(1)
        self._unread = b""
        self._session = {}
        self.requests = []  # the address of each
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network"):
            self._call(f"{domain}.enable")
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **screen)

    def close(self):
        self._process.stdin.close()  # at which Chromium ends
        self._process.wait()
        self._process.stdout.close()

    def open(self, path):
        self._call("Page.navigate", url=path.as_uri())
        self.evaluate(DRAWN)

    def evaluate(self, expression):
        options = {"awaitPromise": True, "returnByValue": True}
        answer = self._call("Runtime.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in answer, answer["exceptionDetails"]
        return answer["result"].get("value")

    def texts(self, selector):
        return self.evaluate(
            f"[...{_all(selector)}].map((each) => each.innerText ?? each.textContent)"
        )

    def text(self, selector):
        return self.texts(selector)[0]

    def rows(self, selector):
        """The cells' texts, for each row in the body of a table."""
        cells = "[...row.cells].map((cell) => cell.innerText)"
        return self.evaluate(f"[...{_all(f'{selector} tbody tr')}].map((row) => {cells})")

    def box(self, selector, text=""):
        """Scrolls to the first such element that has `text` in it, and returns its place."""
        return self.evaluate(f"""{{
          const text = {json.dumps(text)};
          const found = [...{_all(selector)}].find((each) => each.textContent.includes(text));
          found.scrollIntoView({{ block: "nearest" }});
          found.getBoundingClientRect().toJSON();
        }}""")

    def click(self, selector, text=""):
        box = self.box(selector, text)
        point = (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        self.drag(point, point)

    def drag(self, start, end, clicks=1):
        self.hover(start)
        self._mouse("mousePressed", start, button="left", clickCount=clicks)
        self._mouse("mouseMoved", end, button="left")
        self._mouse("mouseReleased", end, button="left", clickCount=clicks)

    def hover(self, point):
        self._mouse("mouseMoved", point)

    def fill(self, selector, value):
        """Sets a text box, or chooses the first option that starts with `value`."""
        self.evaluate(f"""{{
          const field = {_all(selector)}[0];
          const value = {json.dumps(value)};
          const option = [...(field.options ?? [])].find((each) => each.text.startsWith(value));
          field.value = option?.value ?? value;
          for (const kind of ["input", "change"]) field.dispatchEvent(new Event(kind));
        }}""")

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])

    def _mouse(self, kind, point, **details):
        self._call("Input.dispatchMouseEvent", type=kind, x=point[0], y=point[1], **details)

    def _call(self, method, **params):
        number = next(self._ids)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._read()).get("id") != number:
            assert answer.get("method") != "Runtime.exceptionThrown", _error(answer["params"])
            if answer.get("method") == "Network.requestWillBeSent":
                self.requests.append(answer["params"]["request"]["url"])
        assert "error" not in answer, answer["error"]
        return answer["result"]

    def _read(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


def _all(selector):
    return f"document.querySelectorAll({json.dumps(selector)})"


def _error(thrown):
    details = thrown["exceptionDetails"]
    return details.get("exception", {}).get("description", details["text"])[:400]
