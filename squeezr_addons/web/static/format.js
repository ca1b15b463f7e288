// Number and time formatting. Amounts of money and percentages have the same format as in `squeezr gain`.

export const UNKNOWN_VALUE = "–";

const createNumberFormatter = (options) =>
  new Intl.NumberFormat("en-US", { signDisplay: "negative", ...options }).format;
const createUsdFormatter = (digits) => createFixedFormatter(digits, { style: "currency", currency: "USD" });
const formatUsdTwoDecimals = createUsdFormatter(2);
const formatUsdFourDecimals = createUsdFormatter(4);
const formatOneDecimal = createFixedFormatter(1);

/** Return a formatter with `digits` decimals that rounds as Python does: the exact binary value, half to even. */
function createFixedFormatter(digits, options) {
  const precisionOptions = { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode: "halfEven" };
  const formatNumber = createNumberFormatter({ ...precisionOptions, ...options });
  return (value) => formatNumber(value.toFixed(100));
}

export const formatCount = createNumberFormatter({});
export const formatCompact = createNumberFormatter({ notation: "compact", maximumSignificantDigits: 3 });

/** Return `usd` in dollars, or a dash if it is null. */
export function formatUsd(usd) {
  if (usd === null) return UNKNOWN_VALUE;
  return Math.abs(usd) >= 0.1 || !usd ? formatUsdTwoDecimals(usd) : formatUsdFourDecimals(usd);
}

export const formatPercent = (percentage) => `${formatOneDecimal(percentage)}%`;
export const formatPlural = (count, singular, plural = `${singular}s`) =>
  `${formatCount(count)} ${count === 1 ? singular : plural}`;

/** Return `usd`, an amount of `totals`, in dollars, or a dash if no call had a price. */
export const formatTotalUsd = (usd, totals) => formatUsd(usd || totals.is_priced ? usd : null);
export const formatNetUsd = (totals) => formatTotalUsd(totals.net_usd, totals);

/** Return `usd`, a sum over some calls of `totals`, in dollars, or a dash if those calls may all lack a price. */
export const formatSubtotalUsd = (usd, totals) => formatUsd(usd || !totals.unpriced ? usd : null);

/** Return `label` for an amount of money. A subscription's dollars are what an API key would have cost. */
export const labelUsd = (label, isSubscription) => (isSubscription ? `${label} (API-equivalent)` : label);

/** Return `seconds` as M:SS, or as H:MM:SS from one hour. */
export function formatCountdown(seconds) {
  const wholeSeconds = Math.ceil(seconds);
  const padNumber = (value) => String(value).padStart(2, "0");
  const hours = Math.floor(wholeSeconds / 3600);
  const minutes = Math.floor(wholeSeconds / 60) % 60;
  return `${hours ? `${hours}:${padNumber(minutes)}` : minutes}:${padNumber(wholeSeconds % 60)}`;
}

export function formatTimestamp(epochSeconds) {
  const date = new Date(epochSeconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const timeFormat = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return date.toLocaleString(
    "en-US",
    isToday ? { ...timeFormat, second: "2-digit" } : { ...timeFormat, month: "short", day: "numeric" },
  );
}

export function formatDuration(seconds) {
  const minutes = Math.max(0, Math.floor(seconds / 60));
  if (minutes < 60) return minutes ? `${minutes} min` : "under a minute";
  const hours = Math.floor(minutes / 60);
  if (hours >= 48) return `${Math.floor(hours / 24)} days`;
  return minutes % 60 ? `${hours} h ${minutes % 60} min` : `${hours} h`;
}
