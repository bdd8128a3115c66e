"""SCAFFOLD (Karimireddy et al. 2020): control variates that cancel each client's drift."""

import torch

import hushfed


class Scaffold(hushfed.Algorithm):
    """A client answers with the change to its weights, then the change to its control variate."""

    def __init__(self, flat_model, loss, spec):
        self.model, self.loss, self.training = flat_model, loss, spec.training
        sampled = spec.training.sampling != "all"
        self.share = spec.training.cohort / spec.population.size if sampled else 1.0

    def start(self):
        params = self.model.params
        return {"params": params, "control": torch.zeros_like(params)}

    def query(self, state):
        params = state["params"]
        return hushfed.Query(length=2 * len(params), broadcast=state, dtype=params.dtype)

    def answer(self, query, client):
        start, control = query.broadcast["params"], query.broadcast["control"]
        own = client.state.get("control", torch.zeros_like(start))
        params, steps, lr = start.clone(), self.training.local_epochs, self.training.lr
        for _ in range(steps):
            params.requires_grad_()
            loss = self.loss(self.model(params, client.x), client.y)
            params = params.detach() - lr * (torch.autograd.grad(loss, params)[0] - own + control)
        client.state["control"] = own - control + (start - params) / (steps * lr)
        return torch.cat([params - start, client.state["control"] - own])

    def update(self, state, release):
        step, change = release.mean.to(state["params"].dtype).chunk(2)
        return {"params": state["params"] + step, "control": state["control"] + self.share * change}


if __name__ == "__main__":
    # Three clients with the loss curvature * (w - optimum)², as in populations/quadratic.py.
    curvatures, optima = torch.tensor([1.0, 4.0, 0.25]), torch.tensor([0.0, 1.0, 4.0])
    client = torch.tensor([0, 1, 1, 2, 2, 2])
    x = curvatures[client, None].sqrt()
    data = hushfed.Federation.from_tensors(x, x[:, 0] * optima[client], client)
    model = torch.nn.Linear(1, 1, bias=False)
    spec = {"training": {"rounds": 30, "local_epochs": 10, "batch_size": "full", "lr": 0.1}}
    print(f"optimum  {(curvatures * optima)[client].sum() / curvatures[client].sum():.4f}")
    for name, algorithm in (("FedAvg", None), ("SCAFFOLD", Scaffold)):
        result = hushfed.simulate(spec, model, data, algorithm=algorithm)
        print(f"{name:8} {result.model.weight.item():.4f}")
