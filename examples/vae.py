"""A variational autoencoder for the digits. It only names its terms; the config says which is bounded."""

import torch
from torch import Tensor, nn


class VAE(nn.Module):
    """A VAE of the digits. It returns named terms for `instep.Constrained` to minimise or bound."""

    def __init__(self, hidden: int = 128, latent: int = 8) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, hidden), nn.GELU(), nn.Linear(hidden, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.GELU(), nn.Linear(hidden, 64))

    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        """Each sample's distortion (negative log-likelihood) and rate (KL divergence from the prior), in nats."""
        images = batch[0]
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        logits = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        distortion = nn.functional.binary_cross_entropy_with_logits(logits, images, reduction="none").sum(1)
        rate = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return {"distortion": distortion, "rate": rate, "loss": distortion + rate}
