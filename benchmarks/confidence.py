"""Measures the confidence. Each mode but `guarantee` calibrates MODEL on dev, in its folder, and measures on test.

python benchmarks/confidence.py accept MODEL [--off-topic FILE]   the shares accepted and right; the calibration error
python benchmarks/confidence.py guarantee [--mapie]               how often a promise breaks, on synthetic draws
python benchmarks/confidence.py fallback STUDENT TEACHER          what handing over the least sure 30% wins back
python benchmarks/confidence.py surer-half MODEL                  the first metric on the surer half, against all
python benchmarks/confidence.py speed MODEL                       decoding with a calibration against without
"""

import argparse
import statistics
import tempfile
import time

import numpy as np

import condgen
from condgen.inference.guarantee import RISK, fit_and_prove, plan_tests, prove, risk_after_choosing


def calibrated(args):
    model = condgen.load(args.model)
    print(condgen.calibrate(model, accuracy=args.accuracy, right=args.right))
    return model


def first_score(model, outputs, examples):
    metrics = model.config.tasks[model.task_name()].metrics[:1]
    return next(iter(condgen.compute_metrics(outputs, [example.references for example in examples], metrics).values()))


def accept(args):
    model = calibrated(args)
    examples = model.examples(args.split)
    outputs = model.generate(examples)
    right = np.array(
        [first_score(model, [output], [row]) == 100 for output, row in zip(outputs, examples, strict=True)]
    )
    confidence, accepted = (np.array([getattr(o, name) for o in outputs]) for name in ("confidence", "accepted"))
    bins = np.minimum(10 * confidence, 9).astype(int)
    error = np.abs(np.bincount(bins, confidence - right)).sum() / len(right)
    print(f"{args.split}: {len(right)} rows, {right.mean():.1%} right; expected calibration error {error:.3f}")
    print(f"accepted: {accepted.mean():.1%}, of which {right[accepted].sum() / max(accepted.sum(), 1):.1%} right")
    if args.off_topic:
        taken = [output.accepted for output in model.generate(model.read(args.off_topic))]
        print(f"off-topic accepted: {sum(taken)} of {len(taken)}, {np.mean(taken):.1%}")


def draw(rng, count, ease):
    """Synthetic features, with the true chance that each output is right. The formula cannot fit it exactly."""
    x = rng.normal(size=(count, 4))
    return x, 0.985 / (1 + np.exp(-(ease + x[:, 0] + 1.5 * x[:, 1] + 0.4 * x[:, 2] * x[:, 3])))


def true_accuracy(formula, threshold, population):
    x, chance = np.column_stack([population[0], np.ones(len(population[0]))]), population[1]
    scores = x @ formula.right + np.minimum(0, x @ formula.familiar)
    log_odds = formula.shift + scores * np.where(scores < 0, *formula.slopes)
    accepted = (1 + np.tanh(log_odds / 2)) / 2 >= threshold
    return chance[accepted].mean(), accepted.mean()


def guarantee(args):
    """In the last case, the same rows first choose the best of ten checkpoints that differ by chance alone."""
    print("| case | rows | promised | broken | mean share accepted |\n|---|---|---|---|---|")
    cases = [("strong", 4, 700, 1), ("few rows", 4, 200, 1), ("weak", 2, 700, 1), ("barely short", None, 700, 1)]
    for name, ease, rows, checkpoints in [*cases, ("the rows chose the checkpoint", 4, 700, 10)]:

        def sample(rng, count, ease=ease):
            x, chance = draw(rng, count, ease or 0)
            return x, chance if ease else np.full(count, args.accuracy - 0.001)

        population, results = sample(np.random.default_rng(10**6), 100_000), []
        for seed in range(args.draws):
            x, chance = sample(rng := np.random.default_rng(seed), rows)
            luck = rng.random(rows)  # each checkpoint draws a fifth of its luck anew
            tried = [np.where(rng.random(rows) < 0.2, rng.random(rows), luck) < chance for _ in range(checkpoints)]
            kept = int(np.sum(tried, 1).argmax())
            risk = risk_after_choosing(checkpoints, kept)
            formula, proof = fit_and_prove(x[:, None], tried[kept], args.accuracy, risk)
            if proof.threshold is not None:
                results.append(true_accuracy(formula, proof.threshold, population))
        broken = sum(accuracy < args.accuracy for accuracy, _ in results)
        shares = len(results), broken, sum(share for _, share in results)
        print(f"| {name} | {rows} |", *(f"{value / args.draws:.1%} |" for value in shares))
    if args.mapie:
        against_mapie(args)


def against_mapie(args):
    """On the same scores, thresholds and order, from one start; and each with its own plan."""
    from mapie.risk_control import BinaryClassificationController
    from mapie.risk_control.fwer_control import control_fwer
    from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value

    def mapie(scores, right, thresholds):
        controller = BinaryClassificationController(
            lambda x: np.column_stack([1 - x[:, 0], x[:, 0]]),
            "precision",
            args.accuracy,
            1 - RISK,
            list_predict_params=thresholds,
        )
        return min(controller.calibrate(scores[:, None], right.astype(int)).valid_predict_params, default=None)

    population, found = draw(np.random.default_rng(10**6), 100_000, 4)[1], {"ours": [], "MAPIE's default, Holm": []}
    same = 0
    for seed in range(args.draws):
        chance = draw(rng := np.random.default_rng(seed), 700, 4)[1]
        right, log_odds = (rng.random(700) < chance)[140:], np.log(chance / (1 - chance))
        thresholds, budgets = plan_tests(log_odds[:140], 560, args.accuracy)
        thresholds, chance = np.exp(-np.logaddexp(0, -thresholds)), chance[140:]
        found["ours"].append(prove(chance, right, thresholds, budgets, args.accuracy))
        found["MAPIE's default, Holm"].append(mapie(chance, right, np.sort(thresholds)))
        sequence = thresholds[budgets.argmax() :]
        ours = prove(chance, right, sequence, RISK * (np.arange(len(sequence)) == 0), args.accuracy)
        counts, errors = (np.sum((chance >= sequence[:, None]) & among, 1) for among in (True, ~right))
        rates = np.maximum(errors - 1e-6, 0) / counts  # MAPIE rounds rate × count up, which may add an error
        p_values = compute_hoeffding_bentkus_p_value(rates, counts, 1 - args.accuracy, binary=True).ravel()
        same += ours == min(sequence[control_fwer(p_values, RISK, "fixed_sequence")], default=None)
    print(f"from one start, MAPIE's p-values and fixed-sequence test give our threshold in {same} of {args.draws}")
    for name, thresholds in found.items():
        kept = [population[population >= threshold] for threshold in thresholds if threshold is not None]
        broken, share = sum(part.mean() < args.accuracy for part in kept), sum(map(len, kept)) / len(population)
        print(f"{name}: broken in {broken / args.draws:.1%}, mean share accepted {share / args.draws:.1%}")


def fallback(args):
    student, teacher = calibrated(args), condgen.load(args.teacher)
    examples = student.examples(args.split)
    ours, theirs = student.generate(examples), teacher.generate(examples)

    def score(handed_over):
        mixed = [(theirs if row in handed_over else ours)[row] for row in range(len(examples))]
        return first_score(student, mixed, examples)

    count, low, high = round(0.3 * len(examples)), score(()), score(range(len(examples)))
    print(f"{args.split}: student {low:.2f}, teacher {high:.2f}")
    orders = {
        "the least confident": np.argsort([output.confidence for output in ours]),
        "the lowest score": np.argsort([output.score for output in ours]),
        "a random": np.random.default_rng(0).permutation(len(ours)),
    }
    for name, order in orders.items():
        whole = score(set(order[:count].tolist()))
        print(f"{name} 30% handed over: {whole:.2f}, which wins back {(whole - low) / (high - low):.0%}")


def surer_half(args):
    model = calibrated(args)
    examples = model.examples(args.split)
    outputs = model.generate(examples)
    surer = np.argsort([-output.confidence for output in outputs])[: len(outputs) // 2]
    whole = first_score(model, outputs, examples)
    half = first_score(model, [outputs[row] for row in surer], [examples[row] for row in surer])
    print(f"{args.split}: all {len(outputs)} rows {whole:.2f}, the surer half {half:.2f}, ratio {half / whole:.2f}")


def speed(args):
    """In CPU time, in turns with and without, so that other work on the machine falls on both alike."""
    model = calibrated(args)
    inputs, models = [example.source for example in model.examples(args.split)], {"torch": model}
    with tempfile.TemporaryDirectory() as scratch:
        for precision in ("fp32", "int8"):
            condgen.export(args.model, f"{scratch}/{precision}", format="onnx", precision=precision)
            models[f"graph {precision}"] = condgen.load(f"{scratch}/{precision}")
    for name, timed in models.items():
        calibrations = timed.calibrations
        for manner, batches in (("in batches", [inputs]), ("one by one", [[source] for source in inputs[:100]])):
            seconds = {False: [], True: []}
            for is_on in [False, True] * args.rounds:
                timed.calibrations, began = calibrations if is_on else {}, time.process_time()
                assert all((timed.generate(batch)[0].confidence is not None) == is_on for batch in batches)
                seconds[is_on].append(time.process_time() - began)
            ratio = statistics.median(np.divide(seconds[True], seconds[False]))
            rate = sum(map(len, batches)) / statistics.median(seconds[False])
            print(f"{name}, {manner}: {rate:,.0f} inputs/s without; with a calibration it takes {ratio:.3f} as long")


def main():
    modes = {mode.__name__.replace("_", "-"): mode for mode in (accept, guarantee, fallback, surer_half, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("model", nargs="?")
    parser.add_argument("teacher", nargs="?")
    parser.add_argument("--accuracy", type=float, default=0.95)
    parser.add_argument("--right", default="exact_match")
    parser.add_argument("--split", default="test")
    parser.add_argument("--off-topic")
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--mapie", action="store_true", help="also compare with MAPIE, which must be installed")
    args = parser.parse_args()
    modes[args.mode](args)


if __name__ == "__main__":
    main()
