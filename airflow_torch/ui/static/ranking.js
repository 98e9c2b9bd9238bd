// Which metric trainings are judged by, which way is better, and so which is the best.

import { dagId } from "./api.js";

const words = (list) => new RegExp(`(^| )(${list.replaceAll(" ", "|")})( |$)`);
const LOWER = words("loss(es)? err(ors?)? r?mse mae s?mape nll bpc bpb ppl perplexity wer cer fid brier regret logloss");
const HIGHER = words("acc accuracy auc auroc auprc f1 precision recall ap map m?iou dice bleu rouge\\w* r2 ndcg mrr mcc reward psnr ssim");
const HELD_OUT = words("val valid validation eval test dev");
const CHOICES = `airflow-torch/${dagId}`;

export class Ranking {
  #contests = new Map();
  #choices = storedChoices();

  /** `contests` come the latest first. */
  constructor(trainings, contests) {
    for (const contest of contests.toReversed()) this.#contests.set(scoreName(contest), contest);
    const names = [...new Set(trainings.flatMap((training) => [...training.metrics.keys()]))];
    // Several, since the latest may not have had its contest yet.
    const recentRuns = [...new Set(trainings.filter(({ state }) => state === "success").map((one) => one.run_id))].slice(0, 3);
    const isRecent = (name) => trainings.some((one) => recentRuns.includes(one.run_id) && one.metrics.has(name));
    const weight = (name) =>
      8 * isRecent(name) + 4 * this.#contests.has(name) + 2 * HELD_OUT.test(spaced(name)) + Boolean(modeByName(name));
    const weights = new Map(names.map((name) => [name, weight(name)]));
    /** The most telling first. */
    this.names = names.sort((one, other) => weights.get(other) - weights.get(one));
  }

  get metric() {
    return this.names.includes(this.#choices.metric) ? this.#choices.metric : this.names[0];
  }

  /** `mode` is "min" or "max", and `source` says how that is known: "choice", "contest", "name" or "guess". */
  direction(name = this.metric) {
    const { mode, source } = this.#ownDirection(name);
    const chosen = new Map(this.#choices.modes).get(name);
    return chosen && (chosen !== mode || source === "guess") ? { mode: chosen, source: "choice" } : { mode, source };
  }

  #ownDirection(name) {
    if (this.#contests.has(name)) return { mode: this.#contests.get(name).mode, source: "contest" };
    return modeByName(name) ? { mode: modeByName(name), source: "name" } : { mode: "min", source: "guess" };
  }

  choose(metric, mode) {
    const modes = new Map(this.#choices.modes);
    this.#choices = { metric, modes: [...(mode ? modes.set(metric, mode) : modes)] };
    localStorage.setItem(CHOICES, JSON.stringify(this.#choices));
  }

  last(training, name = this.metric) {
    return training.metrics.get(name)?.last;
  }

  /** The best value on the way, which the saved model may no longer have. */
  peak(training, name = this.metric) {
    return training.metrics.get(name)?.[this.direction(name).mode === "min" ? "low" : "high"];
  }

  /** Those that ran to their end with a finite value, the best first. */
  ranked(trainings) {
    const { metric } = this;
    const sign = metric && this.direction(metric).mode === "max" ? -1 : 1;
    const judged = trainings.filter((training) => training.state === "success" && this.last(training, metric) != null);
    return judged.sort((one, other) => sign * (this.last(one, metric) - this.last(other, metric)));
  }
}

/** A contest's own score is of other rows than a logged metric of the same name. */
export function scoreName(contest) {
  return contest.is_scored ? `${contest.metric} (contest)` : contest.metric;
}

function modeByName(name) {
  return LOWER.test(spaced(name)) ? "min" : HIGHER.test(spaced(name)) ? "max" : null;
}

function spaced(name) {
  return name.replace(/([a-z0-9])([A-Z])/g, "$1 $2").toLowerCase().replace(/[^a-z0-9]+/g, " ");
}

function storedChoices() {
  try {
    return JSON.parse(localStorage.getItem(CHOICES)) ?? {};
  } catch {
    return {};
  }
}
