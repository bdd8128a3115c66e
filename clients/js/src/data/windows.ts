// Windows of readings, and a forecast's inputs as docs/protocol.md lays them out.
import { range, sum } from "../numbers.ts";
import type { Form } from "../protocol/terms.ts";

export type Window = NonNullable<Form["window"]>;

export const OWN_CHANNELS = 6;
const GAP = 1.5; // Steps. A clock may jitter, and months differ; one lost reading makes 2.
const DAY = 86400;
const EPOCH_WEEKDAY = 3; // 1 January 1970 was a Thursday, and Monday is 0.

export const spanOf = ({ length, horizon = 0 }: Window): number => length + horizon;

const waitsOf = (times: number[]) => times.slice(1).map((time, index) => time - times[index]);
const modulo = (value: number, by: number) => value - by * Math.floor(value / by);

/** The stated step, or else the lower median of the waits between these rising times. */
export function stepOf(times: number[], window: Window): number {
  const waits = waitsOf(times).filter((wait) => wait > 0);
  return window.step ?? waits.sort((a, b) => a - b)[(waits.length - 1) >> 1] ?? 0;
}

/** Where each window begins. None crosses a gap or a repeated time. */
export function windowStarts(times: number[], window: Window): number[] {
  const longest = GAP * stepOf(times, window);
  const starts = [];
  let next = 0;
  for (const [reading, time] of times.entries()) {
    const wait = time - times[reading - 1];
    if (wait > longest || wait === 0) next = reading;
    if (reading - next + 1 < spanOf(window)) continue;
    starts.push(next);
    next += window.stride;
  }
  return starts;
}

/** From readings × channels to channels × `span`, with zeros after the last reading. */
export const channelsOf = (readings: number[][], span: number): number[] =>
  readings[0].flatMap((_, channel) => range(span).map((at) => readings[at]?.[channel] ?? 0));

export function periodOf({ period, step, length, horizon = 1 }: Window): number {
  const byDays: Record<number, number> = { 1: 7, 7: 52, 28: 12, 29: 12, 30: 12, 31: 12 };
  const natural = step && (step <= DAY / 2 ? Math.round(DAY / step) : byDays[Math.round(step / DAY)]);
  return period ?? (natural && natural <= length ? natural : Math.min(horizon, length));
}

/** `times` goes on over the horizon. The readings and the targets are shares of the `level`. */
export function forecastInputs(past: number[], times: number[], features: number[][], window: Window) {
  const { length } = window;
  const period = periodOf(window);
  const logLevel = Math.fround(Math.log(sum(past.map(Math.abs)) / length || 1));
  const level = Math.exp(logLevel);
  const readings = times.map(
    (_, at) => past[at < length ? at : length - period + ((at - length) % period)] / level,
  );
  const turns = [
    times.map((time) => modulo(time, DAY) / DAY),
    times.map((time) => modulo(Math.floor(time / DAY) + EPOCH_WEEKDAY, 7) / 7),
  ];
  const calendar = turns.flatMap((turn) =>
    [Math.sin, Math.cos].flatMap((wave) => turn.map((share) => wave(Math.fround(2 * Math.PI * share)))),
  );
  const inputs = [
    ...readings,
    ...times.map(() => logLevel),
    ...calendar,
    ...channelsOf(features, times.length),
  ];
  return { inputs, level };
}

/** A missing reading takes the mean at the same time in other periods, or else of all. */
export function withGapsFilled(past: number[], period: number): number[] {
  const mean = (values: number[]) => {
    const known = values.filter(Number.isFinite);
    return known.length ? sum(known) / known.length : undefined;
  };
  const usual = (at: number) =>
    mean(past.filter((_, other) => (other - at) % period === 0)) ?? mean(past) ?? 0;
  return past.map((value, at) => (Number.isNaN(value) ? usual(at) : value));
}
