import * as v from "valibot";
import { textOf } from "../bytes.ts";

export const count = v.pipe(v.number(), v.integer(), v.minValue(0), v.maxValue(2 ** 53));
export const positive = v.pipe(count, v.minValue(1));
export const real = v.pipe(v.number(), v.finite());
export const aboveZero = v.pipe(real, v.gtValue(0));
export const hash = v.pipe(v.string(), v.regex(/^[0-9a-f]{64}$/));
export const base64 = v.pipe(v.string(), v.base64());
export const key = v.pipe(base64, v.regex(/^[^=]{43}=$/));
export const stageName = v.picklist(["scale", "train", "evaluate"]);

export const shaped = v.strictObject({
  name: v.string(),
  type: v.picklist(["float32", "float64", "int64", "int32", "uint8", "bool"]),
  shape: v.array(count),
});
export const listed = v.strictObject({ name: v.string(), sha256: hash, size: count });

export type StageName = v.InferOutput<typeof stageName>;
export type Shaped = v.InferOutput<typeof shaped>;
export type Listed = v.InferOutput<typeof listed>;

/** JSON without the keys that are marked as safe to ignore. */
export const parsedJson = (bytes: Uint8Array): unknown =>
  JSON.parse(textOf(bytes), (name, value) => (name.startsWith("_") ? undefined : value));

/** The value if it fits the schema. Otherwise `fail` gets the first key that does not. */
export function checked<S extends v.GenericSchema>(
  schema: S,
  value: unknown,
  fail: (where: string) => never,
): v.InferOutput<S> {
  const result = v.safeParse(schema, value, { abortEarly: true });
  if (result.success) return result.output;
  return fail(JSON.stringify((v.getDotPath(result.issues[0]) ?? "the whole").slice(0, 80)));
}
