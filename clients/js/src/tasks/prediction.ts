// What the delivered model says of a device's own rows.
import type { Bytes } from "../bytes.ts";
import * as encoding from "../data/encoding.ts";
import { arrayCells, examplesOf, seriesOf, tableOf } from "../data/examples.ts";
import * as windows from "../data/windows.ts";
import { InputError } from "../errors.ts";
import { argmax, range, rowsOf, softmax } from "../numbers.ts";
import { readSafetensors } from "../protocol/tensors.ts";
import type { Form, Terms } from "../protocol/terms.ts";
import type { Data, Prediction } from "../types.ts";
import type { Learner } from "./linear.ts";
import { Slots, Trees } from "./trees.ts";

type Forward = (x: Float32Array, count: number) => Promise<number[][]>;
type StoredScale = Record<"centre" | "deviation" | "low" | "high", number>[];

export async function predictions(
  file: Bytes,
  data: Data,
  { model, data: form }: Terms,
  client: string,
  learner: Learner | null,
): Promise<Prediction[]> {
  const [tensors, metadata] = readSafetensors(file);
  const cells = () =>
    "x" in data && form.arrays
      ? arrayCells(data.x, form)
      : encoding.cellsOf(tableOf(data, form, client), form);
  if (!learner) {
    const trees = new Trees(tensors, new Slots(tensors, form));
    return cells().map((row) => predictionOf(trees.outputs(row), form, [0, 1]));
  }
  const params = Float32Array.from(
    model.tensors.flatMap(({ name, shape }) => [...tensors.get(name, ...shape).values]),
  );
  const forward: Forward = async (x, count) => rowsOf((await learner.predict(params, x)).predictions, count);
  if (form.window?.horizon)
    return forecast(seriesOf(tableOf(data, form, client), form), form.window, forward);

  const stored: StoredScale | undefined = JSON.parse(metadata.interface).scale;
  const scale: encoding.Scale =
    stored?.map((c) => [c.centre, c.deviation, c.low, c.high]) ?? encoding.scaleOfRanges(form);
  const target = scale[scale.length - 1];
  if (!form.window) {
    const { x, count } = examplesOf(
      cells().map((row) => ({ cells: row, target: 0, segment: -1 })),
      form,
      scale,
    );
    return (await forward(x, count)).map((outputs) => predictionOf(outputs, form, target));
  }
  const { times, features } = seriesOf(tableOf(data, form, client), form, false);
  const { length } = form.window;
  const starts = windows.windowStarts(times, form.window);
  const x = Float32Array.from(
    starts.flatMap((at) => windows.channelsOf(features.slice(at, at + length), length)),
  );
  return (await forward(x, starts.length)).map((outputs, window) => ({
    ...predictionOf(outputs, form, target),
    time: times[starts[window] + (length >> 1)],
  }));
}

function predictionOf(outputs: number[], { classes }: Form, [centre, deviation]: number[]): Prediction {
  if (!classes) return { value: centre + deviation * outputs[0] };
  return { value: classes[argmax(outputs)], probabilities: softmax(outputs) };
}

/** The readings after the last one. */
async function forecast(series: ReturnType<typeof seriesOf>, window: windows.Window, forward: Forward) {
  const { length } = window;
  const step = windows.stepOf(series.times, window);
  const last = series.times.at(-1);
  if (last === undefined || !step)
    throw new InputError("A forecast needs readings at several times. Give more.");
  const past = new Array<number>(length).fill(Number.NaN);
  const features = range(length).map(() => series.features[0].map(() => 0));
  for (const [reading, time] of series.times.entries()) {
    const at = length - 1 - Math.round((last - time) / step);
    if (at >= 0) [past[at], features[at]] = [series.targets[reading], series.features[reading]];
  }
  const times = range(windows.spanOf(window)).map((at) => last + (at + 1 - length) * step);
  const filled = windows.withGapsFilled(past, windows.periodOf(window));
  const { inputs, level } = windows.forecastInputs(filled, times, features, window);
  const [ahead] = await forward(Float32Array.from(inputs), 1);
  return ahead.map((share, at) => ({ value: share * level, time: times[length + at] }));
}
