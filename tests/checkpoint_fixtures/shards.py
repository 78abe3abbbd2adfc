"""Write checkpoints with one shard for each rank."""

from checkpoint_fixtures import writers

SHARD_LAYOUTS = {
    "DeepSpeed": ("global_step{step}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", "latest", "global_step{}"),
    "in a folder": ("ckpt_{step}/ds/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", "ckpt_{}/latest", "ds"),
    "Megatron": ("iter_{step:07}/mp_rank_0{rank}/model_optim_rng.pt", "latest_checkpointed_iteration.txt", "{}"),
    "pipeline": ("iter_{step:07}/mp_rank_00{stage}/model_optim_rng.pt", "latest_checkpointed_iteration.txt", "{}"),
}


def write_shards(run, kind, step, ranks, local_rank_count=None, has_pointer=True):
    """Write `step` in `run` as 40 kB split over `ranks`, of which the first `local_rank_count` use this disk."""
    name, pointer, text = SHARD_LAYOUTS[kind]
    for rank in range(local_rank_count or ranks):
        stage = f"_00{rank}" * (ranks > 1)
        shard = writers.write_torch(run / name.format(step=step, rank=rank, stage=stage), bytes(40_000 // ranks))
    if "zero" in name:
        writers.write_torch(shard.with_name("mp_rank_00_model_states.pt"), bytes(10**5))
    if has_pointer:
        writers.write_file(run / pointer.format(step), text.format(step))
