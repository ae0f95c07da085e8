"""Trains the cost model's layers from measured trials, and evaluates them.

refreshing   loads a database's own layer, and retrains it as trials come in
evaluation   scores the models on held-out workloads, for `tilewright model eval`
pretraining  makes the shipped layer, for `make model`
corpus       the made-up workloads that the shipped layer learns from
collecting   measures those workloads
"""
