"""A tiny regression under the real Lightning, with ten steps an epoch."""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pausing import pause_if_requested

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--resume-from")
parser.add_argument("--top-k", action="store_true", help="Without it, each start makes a lightning_logs/version_N.")
arguments = parser.parse_args()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def training_step(self, batch, _):
        pause_if_requested(self.global_step, lambda: self.trainer.received_sigterm)
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


lightning.seed_everything(0)
dataset = torch.utils.data.TensorDataset(torch.randn(40, 8), torch.randn(40, 1))
checkpoint_callback = ModelCheckpoint(f"{arguments.out}/checkpoints", monitor="loss", save_top_k=3, save_last=True)
trainer = lightning.Trainer(
    default_root_dir=arguments.out,
    accelerator="cpu",
    max_epochs=6,
    callbacks=[checkpoint_callback] if arguments.top_k else [],
    enable_progress_bar=False,
)
model = Model()
trainer.fit(model, torch.utils.data.DataLoader(dataset, batch_size=4), ckpt_path=arguments.resume_from)
torch.save(model.state_dict(), f"{arguments.out}/weights.bin")
