export type Reading = { time: Date; kwh: number };

const HOUR = 3_600_000;
const LEAST_HOURS = 8 * 24;
const TIME = /(?:(\d{4})-(\d\d)-(\d\d)|(\d\d?)[./](\d\d?)[./](\d{4}))["T ,;\t]+(\d\d?):\d\d\S*?(?=[",;\t])/;

/** Each hour's sum of the first number after a time. The time counts as the clock on the wall shows it. */
export function hourly(file: string): Reading[] {
  const sums = new Map<number, number>();
  for (const line of file.split(/\r\n|\r|\n/)) {
    const found = TIME.exec(line);
    if (!found) continue;
    const [year, month, day] = found[1] ? found.slice(1, 4) : found.slice(4, 7).reverse();
    const rest = line.slice(found.index + found[0].length).replaceAll('"', "");
    const cells = rest.split(rest[0]).map((cell) => cell.trim().replace(",", "."));
    const kwh = cells.find((cell) => /^-?\d+(\.\d+)?$/.test(cell));
    if (Number(month) > 12) throw new Error("The dates have the month first. Write them like 2025-03-31.");
    const hour = Date.UTC(Number(year), Number(month) - 1, Number(day), Number(found[7]));
    if (kwh) sums.set(hour, (sums.get(hour) ?? 0) + Number(kwh));
  }
  if (sums.size < LEAST_HOURS) {
    throw new Error(
      `The file has readings for ${sums.size} hours, and ${LEAST_HOURS} are needed. A row looks like 2025-03-31 18:00,0.42.`,
    );
  }
  return Array.from(sums, ([hour, kwh]) => ({ time: new Date(hour), kwh }));
}

/** Three weeks up to tonight, with a peak each morning and evening. */
export function madeUp(): Reading[] {
  const today = new Date();
  const midnight = Date.UTC(today.getFullYear(), today.getMonth(), today.getDate() + 1);
  return Array.from({ length: 21 * 24 }, (_, hour) => {
    const peak = (at: number) => Math.exp(-(((hour % 24) - at) ** 2) / 5);
    const kwh = (0.2 + 0.6 * peak(7) + peak(19)) * (0.7 + 0.6 * Math.random());
    return { time: new Date(midnight + (hour - 21 * 24) * HOUR), kwh };
  });
}
