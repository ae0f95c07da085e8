"""Predicts a plan's latency: an analytical estimate, and XGBoost's correction to it.

    plan --> estimate --> features --> pretrained layer --> local layer --> a search's own trees

Each set of trees predicts what those before it got wrong. The package may import `codegen` and the
rows below it, but not `measure` or `db`.

    estimate        a CPU plan's latency, from `compute` (instructions) and `traffic` (caches)
    machine         the rates of a core, round or calibrated; `pricing` says which one a step uses
    conditions      what bears on a kernel's speed beside its plan: the calibration, and cold weights
    features        the numbers that describe a CPU plan to the trees
    gpu/            the estimate and the features of a GPU plan
    prior           the layers that earlier trials trained; pretrained/ has the shipped one
    model           the model of one search, on top of a prior
    boosting        the labels, weights and fitting that all trees share
    objective       the loss that those layers are trained for
    scoring         how well a prior ranks trials that it has not seen
    ranking         the model for a caller's own parameters, with `uncertainty`
    xgboost_import  imports XGBoost late

The estimate's numbers are heuristics that only have to rank plans. The trained layers depend on
each of them, so a change to any needs a new `features.FEATURE_LAYOUT`.
"""
