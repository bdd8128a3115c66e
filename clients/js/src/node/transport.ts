import { existsSync, readFileSync } from "node:fs";
import { request } from "node:https";
import { basename, dirname, join } from "node:path";
import { InputError } from "../errors.ts";
import type { Transport } from "../protocol/link.ts";
import type { Invitation } from "../types.ts";

const UNTRUSTED = /CERT|UNABLE_TO_VERIFY|UNABLE_TO_GET_ISSUER/;

export function httpsTransport({
  address,
  address_file: file,
  certificate,
  authority,
}: Invitation): Transport {
  const finds = (name: string) => file !== undefined && existsSync(join(dirname(file), name));
  if (!(address ? address.startsWith("https://") : finds("."))) {
    throw new InputError(
      "The invitation has no HTTPS address. Ask for one that was made with `enrol --address`.",
    );
  }
  const current = () =>
    file && basename(file) === "address" && finds("address") ? readFileSync(file, "utf8") : address;
  const trust = {
    minVersion: "TLSv1.3",
    ca: certificate ?? authority,
    allowPartialTrustChain: true,
    rejectUnauthorized: true,
    ...(certificate && { checkServerIdentity: () => undefined }), // A pinned one holds under any name.
  } as const;
  return {
    isOver: () => finds("ended") || finds("paused"),
    post: ({ headers, body, signal }) =>
      new Promise((resolve, reject) => {
        const url = `${current()?.trim().replace(/\/$/, "")}/exchange`;
        request(url, { ...trust, method: "POST", headers, signal }, (response) =>
          resolve({ status: response.statusCode ?? 0, body: response }),
        )
          .on("error", (error: NodeJS.ErrnoException) => {
            const cause = `The coordinator's certificate is not the one that the invitation trusts (${error.code})`;
            reject(UNTRUSTED.test(error.code ?? "") ? new InputError(`${cause}. Tell the operator.`) : error);
          })
          .end(body);
      }),
  };
}
