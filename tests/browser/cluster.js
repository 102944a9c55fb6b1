// A real cluster of the drill application, on free loopback ports and in a temporary folder.

import { execFile, spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";

const NODES = ["a", "b", "witness"];

function program() {
  if (!process.env.TWINLOG) throw new Error("set TWINLOG to the path of a twinlog program");
  return process.env.TWINLOG;
}

function isFree(port) {
  return new Promise((resolve) => {
    const server = createServer().on("error", () => resolve(false));
    server.listen(port, "127.0.0.1", () => server.close(() => resolve(true)));
  });
}

/** The first of two free ports a node, below those that the system hands to outgoing connections. */
async function freePorts() {
  for (;;) {
    const first = randomInt(10_000, 20_000);
    const free = await Promise.all(Array.from({ length: 2 * NODES.length }, (_, n) => isFree(first + n)));
    if (free.every(Boolean)) return first;
  }
}

export class Cluster {
  #children = new Map();
  /** What the processes have written to standard error. */
  log = "";

  async start(...flags) {
    this.folder = await mkdtemp(join(tmpdir(), "twinlog-browser-"));
    const port = String(await freePorts());
    await this.run([
      "init",
      this.folder,
      "--app",
      "drill",
      "--on-failure",
      "dead-letter",
      "--base-port",
      port,
      ...flags,
    ]);
    const settings = join(this.folder, "twinlog.toml");
    await writeFile(settings, `silence_timeout = "1s"\n${await readFile(settings, "utf8")}`);
    NODES.forEach((name) => this.startNode(name));
    // The witness's page outlives any primary.
    this.url = (await this.whenProtected()).nodes.find((node) => node.name === "witness").url;
  }

  /** Runs a command to its end, and gives its output. */
  async run(args, input = "") {
    const running = promisify(execFile)(program(), ["-C", this.folder, ...args], { timeout: 90_000 });
    running.child.stdin.on("error", () => {}).end(input);
    return (await running).stdout;
  }

  /** Runs a command until it is killed. */
  spawn(name, args) {
    const child = spawn(program(), ["-C", this.folder, ...args], { stdio: ["pipe", "ignore", "pipe"] });
    child.stderr.on("data", (text) => (this.log += text));
    this.#children.set(name, { child, ended: once(child, "exit") });
  }

  /** The node ends with this process, even if that is killed. */
  startNode(name) {
    this.spawn(name, ["node", "--with-parent", name]);
  }

  async kill(name) {
    const { child, ended } = this.#children.get(name);
    child.kill("SIGKILL");
    await ended;
  }

  async whenProtected() {
    const status = this.run(["status", "--json", "--wait", "protected", "--timeout", "60s"]);
    return JSON.parse(await status.catch((error) => Promise.reject(new Error(`${error.message}\n${this.log}`))));
  }

  send(source, type, ...messages) {
    return this.run(
      ["send", "-", "--source", source, "--type", type],
      messages.map((m) => JSON.stringify(m)).join("\n"),
    );
  }

  async token(name) {
    return (await readFile(join(this.folder, "keys", `${name}.token`), "utf8")).trim();
  }

  async stop() {
    await Promise.allSettled([...this.#children.keys()].map((name) => this.kill(name)));
    if (this.folder) await rm(this.folder, { recursive: true, force: true });
  }
}
