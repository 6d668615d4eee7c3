"""PINA: a physics-informed net. Its Trainer is a subclass of Lightning's, and it takes gradients in evaluation."""

import torch
from common import WHERE, finish
from pina import Condition, Trainer
from pina.domain import CartesianDomain
from pina.equation import Equation
from pina.model import FeedForward
from pina.operator import grad
from pina.problem import SpatialProblem
from pina.solver import PhysicsInformedSingleModelSolver


def residual(x, u):
    return grad(u, x, components=["u"], d=["x"]) - torch.cos(x.extract("x"))


class Sine(SpatialProblem):
    output_variables = ("u",)
    spatial_domain = CartesianDomain({"x": [0, 1]})
    domains = {"inside": spatial_domain}  # noqa: RUF012
    conditions = {"inside": Condition(domain="inside", equation=Equation(residual))}  # noqa: RUF012


def main():
    torch.manual_seed(0)
    problem = Sine()
    problem.output_variables = ["u"]
    problem.discretise_domain(32, "grid")
    solver = PhysicsInformedSingleModelSolver(problem, FeedForward(1, 1, layers=[8]))
    trainer = Trainer(solver, **WHERE, max_epochs=4, batch_size=5, train_size=0.75, test_size=0.25, shuffle=False)
    trainer.train()
    loss = trainer.callback_metrics["train_loss"]
    trainer.test()
    finish(trainer, solver, train_loss=loss, test_loss=trainer.callback_metrics["test_loss"])


if __name__ == "__main__":
    main()
