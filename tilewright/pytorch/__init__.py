"""`torch.compile(model, backend="tilewright")`, for inference.

graph --capture--> ATen nodes --translate--> network --group--> workloads --look up--> steps
"""
