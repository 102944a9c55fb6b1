// The dashboard in Chromium, on real clusters. The tests of one cluster run in order, and share its page.

import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { createServer } from "node:http";
import { delimiter, join } from "node:path";
import { after, afterEach, before, describe, test } from "node:test";

import { chromium } from "playwright-core";

import { Cluster } from "./cluster.js";

const PATIENCE_MS = 60_000;
const MARKUP = `<img src=x onerror="window.ran=1"><script>window.ran=1</script>`;

let browser;

before(async () => {
  const paths = process.env.PATH.split(delimiter).flatMap((at) => [join(at, "chromium"), join(at, "chromium-browser")]);
  const executablePath = paths.find(existsSync);
  assert.ok(executablePath, "chromium is not on PATH");
  browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
});

after(() => browser?.close());

/** A page that notes all that should never happen in it. */
class Tab {
  #faults = [];
  /** The failed requests that the present test brings about. Chromium logs each as an error. */
  expected = null;

  async open(url) {
    this.page = await (await browser.newContext({ ignoreHTTPSErrors: true })).newPage();
    this.page.setDefaultTimeout(PATIENCE_MS);
    this.page.on("pageerror", (error) => this.#faults.push(error.stack));
    this.page.on("request", (request) => {
      if (!request.url().startsWith(`${url}/`)) this.#faults.push(`a request to ${request.url()}`);
    });
    // Breaches of the content security policy are among these.
    this.page.on("console", (message) => {
      const text = message.text();
      // A busy machine may cause a failover at any time, and the page asks again after a 503.
      const isExpected = text.startsWith("Failed to load resource") && (/503/.test(text) || this.expected?.test(text));
      if (message.type() === "error" && !isExpected) this.#faults.push(`${text} (${message.location().url})`);
    });
    return this.page.goto(url);
  }

  assertNoFaults() {
    this.expected = null;
    assert.deepEqual(this.#faults.splice(0), []);
  }

  /** Waits until an element shows all of these texts. */
  async sees(selector, ...texts) {
    const found = texts.reduce((all, hasText) => all.filter({ hasText }), this.page.locator(selector));
    await found
      .first()
      .waitFor()
      .catch(async (error) => {
        assert.fail(`${error.message}\nThe page says:\n${await this.page.innerText("body")}`);
      });
  }

  async search(question) {
    await this.page.fill("#question", question);
    await this.page.press("#question", "Enter");
  }

  async redrive(id, why) {
    await this.page.locator("#held tr", { hasText: id }).getByRole("button", { name: "Redrive" }).click();
    await this.page.getByLabel("Reason").fill(why);
    await this.page.getByLabel("Reason").press("Enter");
  }

  async signIn(token) {
    await this.page.getByLabel("Token", { exact: true }).fill(token);
    await this.page.getByRole("button", { name: "Sign in" }).click();
  }
}

const transfer = (memo) => ({ from: 900_001, to: 900_002, amount: 5, memo });
const deposit = { account: 900_001, amount: 100 };

describe("an open cluster", () => {
  const [cluster, tab] = [new Cluster(), new Tab()];
  let response;

  before(async () => {
    await cluster.start();
    await cluster.send("funds", "Deposit", deposit);
    response = await tab.open(cluster.url);
  });
  afterEach(() => tab.assertNoFaults());
  after(() => Promise.allSettled([tab.page?.close(), cluster.stop()]));

  test("shows its health and each node's role", async () => {
    assert.match(response.headers()["content-security-policy"], /default-src 'self'/);
    await tab.sees("#health", "protected");
    await tab.sees("#meaning", "two disks");
    await tab.sees("#app", "drill");
    await tab.sees("#nodes li", "primary", /Transaction \d/);
    await tab.sees("#nodes li", "backup", /Transaction \d/, "✓ Safe to stop");
    await tab.sees("#nodes li", "witness", "Only votes");
    await tab.sees("#terms li", "Cluster formed");
  });

  test("shows how far a consumer is behind", async () => {
    await cluster.run(["read", "postings", "--consumer", "audit"]);
    await cluster.send("more", "Deposit", ...Array(3).fill({ account: 900_003, amount: 1 }));
    await tab.sees("#consumers li .heading", "audit", "postings");
    await tab.sees("#consumers li strong", /^3$/);
  });

  test("plots throughput and latency under load", async () => {
    cluster.spawn("bench", ["bench", "--rate", "500", "--accounts", "300", "--seconds", "120"]);
    try {
      await tab.sees("#throughput dl div", /^committed[1-9]/);
      await tab.sees("#latency dl div", /^p50[\d.]+ m?s$/);
      await tab.sees("#latency dl div", /^p99[\d.]+ m?s$/);
      for (const plot of ["#throughput", "#latency"]) {
        await tab.page.locator(`${plot} .line`).first().waitFor({ state: "attached" });
      }
    } finally {
      await cluster.kill("bench");
    }
  });

  test("takes rates and percentiles from differences, within one primary's process", async () => {
    const samples = await tab.page.evaluate(async () => {
      const traffic = new (await import("/dashboard/charts.js")).Traffic();
      const reading = (term, pid, committed, rejected, counts) => ({
        term,
        primary: "a",
        nodes: [{ name: "a", pid }],
        counters: { committed, rejected },
        commit_latency: { bounds_ms: [1, 2], counts },
      });
      traffic.add(reading(1, 7, 100, 0, [500, 0, 0]), 0);
      traffic.add(reading(1, 7, 300, 10, [500, 50, 50]), 2);
      traffic.add(reading(2, 8, 400, 10, [900, 90, 90]), 3);
      traffic.add(null, 4);
      return traffic.samples;
    });
    assert.deepEqual(samples, [
      { time: 0 },
      { time: 2, committed: 100, others: 5, p50: 2, p99: 2 },
      { time: 3, committed: 100, others: 0, newTerm: 2 },
      { time: 4 },
    ]);
  });

  test("keeps markup in a dead letter as text", async () => {
    await cluster.send("<i>web/1", "Transfer", transfer(`drill:error:${MARKUP}`));
    await tab.sees("#held .error", MARKUP);
    await tab.sees("#held pre", JSON.stringify(MARKUP).slice(1, -1));
    await tab.redrive("<i>web/1:1", MARKUP);
    await tab.sees("#redriven", "Redrove <i>web/1:1: dead lettered", MARKUP);
    await tab.page.getByRole("button", { name: "<i>web/1:1" }).click();
    await tab.sees("#findings tr", "failed", MARKUP);
    assert.equal(await tab.page.locator("body :is(img, script, i)").count(), 0);
    assert.equal(await tab.page.evaluate(() => window.ran), undefined);
  });

  test("redrives a held input", async () => {
    await cluster.send("pay", "Transfer", transfer("drill:flaky:1"));
    await tab.redrive("pay:1", "the rates are back & fresh");
    await tab.sees("#redriven", /Redrove pay:1: committed in transaction \d+/, '{ "balance": "95" }');
    await tab.page.locator("#held tr", { hasText: "pay:1" }).waitFor({ state: "detached" });
    assert.match(await cluster.run(["state", "accounts", "900002"]), /"balance":"5"/);
  });

  test("searches the log", async () => {
    await tab.search("funds:1");
    await tab.sees("#findings tr", "funds:1", "committed", 'write accounts 900001 = { "balance": "100" }');
    const txn = await tab.page.locator("#findings .link").first().innerText();
    await tab.search(`1..${txn}`);
    await tab.sees("#findings tr", "a new leader's first entry");
    await tab.search(txn);
    await tab.sees("#findings tr", "funds:1", "Deposit");
    await tab.search("accounts 900001");
    await tab.sees("#findings tr", "written", "funds:1", '{ "balance": "100" }');
    await tab.search("select 9007199254740993 AS big, 'x' AS other");
    await tab.sees("#findings table", "big", "9007199254740993");
    await tab.search("SELECT 'a row' AS error");
    await tab.sees("#findings td", "a row");
  });

  test("says what a search left out, and why one failed", async () => {
    await tab.search("accounts 777777");
    await tab.sees("#remarks", "has never had a row 777777");
    await tab.search("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n");
    await tab.sees("#remarks", "Only the first 200 rows are shown");
    assert.equal(await tab.page.locator("#findings tbody tr").count(), 200);
    await tab.search("what");
    await tab.sees("#remarks .bad", "Give SOURCE:SEQ");
    tab.expected = /status of 400/;
    await tab.search("SELECT nothing_such");
    await tab.sees("#remarks .bad", "no such column");
  });

  test("fits a narrow screen", async () => {
    await tab.page.setViewportSize({ width: 360, height: 740 });
    assert.ok(await tab.page.evaluate(() => document.documentElement.scrollWidth <= 360));
    await tab.page.setViewportSize({ width: 1280, height: 720 });
  });

  test("lets a page of another origin neither post nor read", async (t) => {
    const server = createServer((_, reply) => reply.setHeader("content-type", "text/html").end("<body>"));
    await once(server.listen(0, "127.0.0.1"), "listening");
    const page = await browser.newPage();
    t.after(() => page.close().finally(() => server.close().closeAllConnections()));
    await page.goto(`http://127.0.0.1:${server.address().port}`);

    const [inputs, body] = [`${cluster.url}/v1/inputs/Deposit`, JSON.stringify({ account: 900_009, amount: 1 })];
    for (const path of ["/", "/v1/status", "/v1/held", "/v1/state/accounts/900001", "/v1/log/trace/funds:1"]) {
      await assert.rejects(
        page.evaluate((url) => fetch(url).then((got) => got.text()), cluster.url + path),
        /Failed to fetch/,
      );
    }
    // A browser sends these two without asking the node first.
    await page.evaluate(
      ([url, body]) =>
        fetch(url, { method: "POST", mode: "no-cors", body }).then(
          () => {},
          () => {},
        ),
      [inputs, body],
    );
    const refusal = page.waitForResponse((got) => got.url() === inputs && got.request().isNavigationRequest());
    await page.evaluate((action) => {
      document.body.appendChild(Object.assign(document.createElement("form"), { method: "post", action })).submit();
    }, inputs);
    assert.equal((await refusal).status(), 403);

    // The same post does count when no page sends it, and is the first that does.
    await cluster.whenProtected();
    assert.deepEqual((await (await fetch(inputs, { method: "POST", body })).json()).reply, { balance: "1" });
  });

  test("shows a killed primary as a failover", async () => {
    const { primary, term } = await cluster.whenProtected();
    await tab.sees("#terms li", `term ${term} ·`);
    await cluster.kill(primary);
    await tab.sees("#health", "degraded");
    await tab.sees("#nodes li", new RegExp(`^${primary}unreachable`));
    await tab.sees("#nodes li", "primary", "Not safe to stop");
    await tab.sees("#problems code", `node ${primary}`);
    await cluster.send("later", "Deposit", deposit); // A term is dated by its first commit.
    await tab.sees("#terms li:first-child", "Failover", new RegExp(`term (?!${term} )\\d+`), /\d UTC/);
    await tab.sees("#throughput text", /^term \d+$/);
    cluster.startNode(primary);
    await tab.sees("#health", "protected");
  });

  test("says that the view is stale while its node is gone", async () => {
    tab.expected = /net::ERR_/;
    await cluster.kill("witness");
    await tab.sees("#stale", "This view is stale", "Try a", "Try b");
    cluster.startNode("witness");
    await tab.page.locator("#stale").waitFor({ state: "hidden" });
  });
});

describe("a secure cluster", () => {
  const [cluster, tab] = [new Cluster(), new Tab()];

  before(async () => {
    await cluster.start("--secure");
    await cluster.send("funds", "Deposit", deposit);
    await cluster.send("pay", "Transfer", transfer("drill:flaky:1"));
  });
  afterEach(() => tab.assertNoFaults());
  after(() => Promise.allSettled([tab.page?.close(), cluster.stop()]));

  test("asks for a token, and again after a wrong one", async () => {
    tab.expected = /status of 401/;
    assert.match(cluster.url, /^https:/);
    await tab.open(cluster.url);
    await tab.signIn("not-a-token");
    await tab.sees("#refused", "not accepted");
    assert.equal(await tab.page.locator("#nodes li").count(), 0);
    await tab.signIn(await cluster.token("reader"));
    await tab.sees("#health", "protected");
  });

  test("keeps the token over a reload", async () => {
    await tab.page.reload();
    await tab.sees("#health", "protected");
  });

  test("lets a reader search, but not redrive", async () => {
    tab.expected = /status of 403/;
    await tab.search("pay:1");
    await tab.sees("#findings tr", "dead lettered");
    await tab.redrive("pay:1", "trying my luck");
    await tab.sees("#redriven .bad", "Not allowed");
    assert.match(await cluster.run(["quarantine", "list"]), /pay:1/);
  });

  test("lets an admin redrive", async () => {
    tab.expected = /status of 401/;
    await tab.page.getByRole("button", { name: "Sign out" }).click();
    await tab.signIn(await cluster.token("admin"));
    await tab.redrive("pay:1", "the rates are back");
    await tab.sees("#redriven", "Redrove pay:1: committed");
  });
});
