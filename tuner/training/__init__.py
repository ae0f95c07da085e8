"""Trains the cost model's layers from measured trials, and evaluates them.

refreshing       loads a database's own layer, and retrains it as trials come in
evaluation       scores the models on held-out workloads, for `tilewright model eval`
pretraining      makes the shipped CPU layer, for `make model`
corpus           the made-up workloads that it learns from
collecting       measures those workloads
gpu_pretraining  makes the shipped GPU layer; `gpu_corpus` and `gpu_collecting` go with it
archive          the files in `training/` that keep the measured trials
examples         turns those trials into training data
shipping         writes a layer into the package
"""
