import { InputError } from "../errors.ts";
import type { Transport } from "../protocol/link.ts";
import type { Invitation } from "../types.ts";

/** A browser checks the certificate by its own authorities, whatever the invitation pins. */
export function fetchTransport({ address = "" }: Invitation): Transport {
  if (!/^(https:\/\/|http:\/\/(127\.0\.0\.1|\[::1\]|localhost)(:\d+)?(\/|$))/.test(address)) {
    throw new InputError(
      "The invitation has no HTTPS address. Ask for one that was made with `enrol --address`.",
    );
  }
  const url = `${address.replace(/\/$/, "")}/exchange`;
  return {
    isOver: () => false,
    async post(request) {
      const alone = { credentials: "omit", redirect: "error", referrerPolicy: "no-referrer" } as const;
      const response = await fetch(url, { ...request, ...alone, method: "POST" });
      return { status: response.status, body: chunksOf(response.body) };
    },
  };
}

/** Not every browser can iterate over a stream. */
async function* chunksOf(body: ReadableStream<Uint8Array> | null): AsyncIterable<Uint8Array> {
  const reader = body?.getReader();
  for (let part = await reader?.read(); part?.value; part = await reader?.read()) yield part.value;
}
