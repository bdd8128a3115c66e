// The arrays x and y of a file that NumPy's `savez` or `savez_compressed` wrote.
import { inflateRawSync } from "node:zlib";
import { InputError } from "../errors.ts";
import { Work, type Worked } from "../tasks/work.ts";
import type { Data } from "../types.ts";

const TYPES = {
  "<f4": Float32Array,
  "<f8": Float64Array,
  "<i8": BigInt64Array,
  "<i4": Int32Array,
  "<i2": Int16Array,
  "|i1": Int8Array,
  "|u1": Uint8Array,
  "|b1": Uint8Array,
};

/** Unpacking is part of the work, so that it can be stopped and does not delay the answer. */
export class WorkOnFiles extends Work {
  override async answer(data: Data | { npz: Uint8Array }): Promise<Worked> {
    return super.answer("npz" in data ? readNpz(data.npz) : data);
  }
}

function readNpz({ buffer, byteOffset, byteLength }: Uint8Array): Data {
  const file = Buffer.from(buffer, byteOffset, byteLength);
  const members = membersOf(file);
  const [x, y, clients] = ["x", "y", "client"].map((name) => members.get(`${name}.npy`));
  if (!(x && y)) throw new InputError("The .npz has no arrays x and y. Save it with both.");
  if (clients && new Set(arrayOf(clients())).size > 1) {
    throw new InputError("The .npz has the rows of several clients. Give this client's rows alone.");
  }
  return { x: arrayOf(x()), y: arrayOf(y()) };
}

function membersOf(zip: Buffer): Map<string, () => Buffer> {
  const end = zip.lastIndexOf("PK\x05\x06");
  if (end < 0) throw new InputError("The .npz is cut short, or is no archive. Save it again.");
  const members = new Map<string, () => Buffer>();
  let at = zip.readUInt32LE(end + 16);
  while (zip.toString("latin1", at, at + 4) === "PK\x01\x02") {
    const [method, name, extra, comment] = [10, 28, 30, 32].map((offset) => zip.readUInt16LE(at + offset));
    const [size, local] = [20, 42].map((offset) => zip.readUInt32LE(at + offset));
    const start = local + 30 + zip.readUInt16LE(local + 26) + zip.readUInt16LE(local + 28);
    const stored = zip.subarray(start, start + size);
    members.set(zip.toString("utf8", at + 46, at + 46 + name), () =>
      method ? inflateRawSync(stored) : stored,
    );
    at += 46 + name + extra + comment;
  }
  return members;
}

function arrayOf(npy: Buffer): Float64Array {
  const start = npy[6] === 1 ? 10 + npy.readUInt16LE(8) : 12 + npy.readUInt32LE(8);
  const type = /'descr': '(...)', 'fortran_order': False/.exec(npy.toString("latin1", 0, start))?.[1] ?? "";
  if (!(type in TYPES))
    throw new InputError("The .npz has an array that is not plain numbers in C order. Convert it.");
  const values = new TYPES[type as keyof typeof TYPES](new Uint8Array(npy.subarray(start)).buffer);
  return Float64Array.from<number | bigint>(values, Number);
}
