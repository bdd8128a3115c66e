import { Client, type Offer, type Outcome, type Prediction, type Progress, roundedUp } from "hushfed";
import { hourly, madeUp, type Reading } from "./readings.ts";

const element = <Kind extends HTMLElement>(id: string) => document.getElementById(id) as Kind;
const say = (text: string) => element("status").replaceChildren(text);
const show = (id: string, shown = true) => element(id).toggleAttribute("hidden", !shown);
const items = (lines: string[]) =>
  lines.map((textContent) => Object.assign(document.createElement("li"), { textContent }));

let readings: Reading[] = [];
const { invitation, helper } = await (await fetch("setting.json")).json();
const client = new Client({
  invitation,
  helper,
  state: `example/${helper.key}`,
  data: () => readings,
  // The page's own words below are true of any run that passes these.
  limits: { maxEpsilon: 4.01, requireSecureAggregation: true, requireOwnNoise: true },
  consent,
  onProgress,
});

function consent({ answers, maskedAmong, privacy, lines }: Offer): Promise<boolean> {
  const plain = [
    "Your readings do not leave. This device works out from them a small correction to a shared forecast.",
    `It sends such a correction up to ${answers} times. Each is masked, so the coordinator sees only a sum over ${maskedAmong} homes, with random noise added.`,
    `The noise limits what anyone can learn about your home. The limit is called ε, and lower is safer. Here it is ${roundedUp(privacy?.epsilon ?? 0)}.`,
    "That holds as long as the coordinator and a second server, the helper, do not work together. The coordinator does see that you take part, and when.",
    "You can withdraw at any time. What was sent before then stays in the forecast.",
  ];
  element("plain").replaceChildren(...items(plain));
  element("terms").replaceChildren(...items(lines));
  show("consent");
  say("");
  return new Promise<boolean>((resolve, reject) => {
    element("agree").onclick = () => resolve(true);
    element("decline").onclick = () => reject(new Error("Nothing of your readings has left this device."));
  }).finally(() => show("consent", false));
}

async function onProgress(progress: Progress): Promise<void> {
  if (progress.step === "preparing") say("Getting the model ready.");
  if (progress.step === "unreachable") say("The coordinator does not answer. This page keeps trying.");
  if (progress.step === "working") {
    const round = `Round ${progress.round} of ${progress.rounds}`;
    say(`${round}: training on this device. It takes a fixed time, which shows nothing of your readings.`);
  }
  if (progress.step === "waiting") say("Waiting for the neighbours.");
  showOutcome(await client.status());
}

function showOutcome({ privacy, epsilonSpent, rounds, stopped }: Outcome): void {
  if (privacy) {
    const spent = epsilonSpent ?? 0;
    Object.assign(element("share"), { max: privacy.epsilon, value: spent });
    element("spent").textContent =
      `ε = ${roundedUp(spent)} of ${roundedUp(privacy.epsilon)}, in ${rounds} round${rounds === 1 ? "" : "s"}.`;
    show("budget");
  }
  show("withdraw", privacy !== null && stopped !== "withdrawn");
  if (stopped !== "withdrawn") return;
  show("choose", false);
  say("You have withdrawn, and this device sends nothing more. What it has sent stays in the forecast.");
}

function showForecast(hours: Prediction[]): void {
  const values = hours.map(({ value }) => Math.max(Number(value), 0));
  const times = hours.map(({ time = 0 }) => new Date(1000 * time).toISOString());
  const [most, total] = [Math.max(...values), values.reduce((a, b) => a + b)];
  const clock = (at: number) => times[at].slice(11, 16);
  element("total").textContent =
    `About ${total.toFixed(1)} kWh from ${times[0].slice(0, 10)} at ${clock(0)}, with a peak of ${most.toFixed(2)} kWh at ${clock(values.indexOf(most))}.`;
  const bars = values.map((value, at) => {
    const bar = Object.assign(document.createElement("div"), {
      title: `${clock(at)}: ${value.toFixed(2)} kWh`,
    });
    bar.style.height = `${(100 * value) / most}%`;
    bar.dataset.hour = at % 6 ? "" : clock(at);
    return bar;
  });
  element("bars").replaceChildren(...bars);
  show("forecast");
}

async function takePart(read: () => Promise<Reading[]>): Promise<void> {
  try {
    readings = await read();
    show("choose", false);
    say("Getting ready.");
    const outcome = await client.run();
    if (outcome.stopped === "finished") {
      showForecast(await client.predict(readings));
      say(outcome.problem ?? "The run is over, and the model is on this device.");
    }
    showOutcome(outcome);
  } catch (error) {
    say(error instanceof Error ? error.message : String(error));
    element<HTMLInputElement>("file").value = ""; // Or the same file could not be chosen again.
    show("choose");
  }
}

element("made-up").onclick = () => takePart(async () => madeUp());
element("file").onchange = () =>
  takePart(async () => hourly((await element<HTMLInputElement>("file").files?.[0]?.text()) ?? ""));
element("withdraw").onclick = async () => showOutcome(await client.withdraw());
show("choose");
const earlier = await client.status();
if (earlier.privacy) say("This page does not keep your readings. Choose them again to go on.");
showOutcome(earlier);
