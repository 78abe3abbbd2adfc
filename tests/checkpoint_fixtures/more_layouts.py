"""Further trainers' layouts, written from knowledge of their saving code. Names and answers are model-labelled.

In a template, `{s}` is the step, `[a,b]` gives one file for each choice, and `:kind` overrides the suffix's kind.
"""

# ruff: noqa: E501

import re

_KIND_BY_SUFFIX = {"pt": "torch", "pth": "torch", "ckpt": "torch", "tar": "torch", "distcp": "torch", "pyth": "torch"}
_KIND_BY_SUFFIX |= {"pkl": "pickle", "pdparams": "pickle", "pdopt": "pickle", "metadata": "pickle"}
_KIND_BY_SUFFIX |= {kind: kind for kind in ("safetensors", "json", "npz", "zip")}
_KIND_BY_SUFFIX |= dict.fromkeys(("yaml", "yml", "txt", "log", "csv"), "text:a: 1\n")
_DCP = "[__0_0.distcp,__1_0.distcp,.metadata]"


def expand_templates(templates, step=0):
    """Yield the path and kind of each file that the space-separated `templates` describe at `step`."""
    for template in templates.split():
        if choice := re.search(r"\[([^][]*)]", template):
            alternatives = (template.replace(choice[0], option, 1) for option in choice[1].split(","))
            yield from expand_templates(" ".join(alternatives), step)
        else:
            path, _, kind = template.format(s=step, n=step + 1, t=step * 8).partition(":")
            yield path, kind or _KIND_BY_SUFFIX.get(path.rpartition(".")[2], "bytes")


def build_layout(name, save, latest, *, steps=(500, 1000, 1500), before="", shared="", after="", needs="", own=True):
    """Build the layout `name`: at each of `steps`, `save` is written and then `shared` is rewritten.

    `own` is true if resuming needs the last `save`. `latest` is the template of the expected latest checkpoint.
    """
    saves = [dict(expand_templates(save, step)) for step in steps]
    rewritten = dict(expand_templates(shared, steps[-1]))
    files = dict(expand_templates(before))
    for save_files in saves:
        files |= save_files
    files |= rewritten | dict(expand_templates(after, steps[-1]))
    old_saves = saves[:-1] if own else saves
    return {
        "name": name,
        "files": list(files.items()),
        "latest": [path for path, _ in expand_templates(latest, steps[-1])] or [None],
        "needed": [*(saves[-1] if own else ()), *rewritten, *dict(expand_templates(needs, steps[-1]))],
        "removable": [path for save_files in old_saves for path in save_files],
        "old": [list(save_files) for save_files in old_saves],
        "saves": [list(save_files) for save_files in saves],
    }


def _build_layout_without_checkpoints(name, files, steps=(100, 200, 300)):
    templates = []
    for step in steps:
        templates += [f"{path}:{kind}" for path, kind in expand_templates(files, step)]
    return build_layout(name, "", "", before=" ".join(templates))


_EPOCHS = {"steps": (1, 2, 3)}

MORE_LAYOUTS = [
    build_layout(
        "gpt-neox",
        "global_step{s}/[layer_00-model_00-model_states.pt,layer_02-model_00-model_states.pt,mp_rank_00_model_states.pt,zero_pp_rank_0_mp_rank_00_optim_states.pt,configs/125M.yml]",
        "global_step{s}",
        shared="latest:text:global_step{s}",
    ),
    build_layout(
        "composer",
        "checkpoints/ep0-ba{s}-rank[0,1].pt",
        "checkpoints/[ep0-ba{s},latest]-rank[0,1].pt",
        shared="checkpoints/latest-rank0.pt:link:ep0-ba{s}-rank0.pt checkpoints/latest-rank1.pt:link:ep0-ba{s}-rank1.pt",
    ),
    build_layout(
        "composer-sharded", "ep0-ba{s}/" + _DCP, "ep0-ba{s} latest-rank0.pt", shared="latest-rank0.pt:link:ep0-ba{s}"
    ),
    build_layout(
        "olmo",
        "step{s}/[config.yaml,model/rank_0.safetensors,model/metadata.json,optim/rank_0.safetensors,train/rank0.pt] step{s}-unsharded/[config.yaml,model.pt,optim.pt,train.pt]",
        "step{s}",
        shared="latest:link:step{s} latest-unsharded:link:step{s}-unsharded",
        after="step2000-tmp/config.yaml",
    ),
    build_layout(
        "olmo-core",
        "step{s}/[train/rank0.pt,train/rank1.pt,config.json,.metadata.json] step{s}/model_and_optim/" + _DCP,
        "step{s}",
    ),
    build_layout(
        "nanotron",
        "{s}/[config.yaml,model/model/decoder/0/pp_block/attn/model_weight_pp-rank-0-of-1_tp-rank-0-of-1.safetensors,optimizer/optimizer_pp-0-of-1_tp-0-of-1_exp-0-of-1.pt,lr_scheduler/lr_scheduler.pt,random/tp-0-of-1_dp-0-of-1_pp-0-of-1.pt,checkpoint_metadata.json]",
        "{s}",
        steps=(5, 10, 15),
        shared="latest.txt:text:{s}",
    ),
    build_layout(
        "fairseq",
        "checkpoint_1_{s}.pt",
        "checkpoint_last.pt",
        after="checkpoint_best.pt checkpoint_last.pt",
        needs="checkpoint_last.pt",
        own=False,
    ),
    build_layout("metaseq", "checkpoint_{s}-model_part-[0,1]-shard[0,1].pt", "checkpoint_{s}-model_part-0-shard0.pt"),
    build_layout(
        "nemo2",
        "checkpoints/gpt--val_loss=2.50-step={s}-consumed_samples={t}.0/[context/io.json,weights/common.pt,weights/__0_0.distcp,weights/.metadata]",
        "checkpoints/gpt--val_loss=2.50-step={s}-consumed_samples={t}.0",
        after="checkpoints/gpt--val_loss=2.40-step=2000-consumed_samples=16000.0[-unfinished:text:,/context/io.json,/weights/common.pt]",
    ),
    build_layout(
        "levanter",
        "checkpoints/abc123xy/step-{s}/[d/{s}aa,manifest.ocdbt,metadata.json]",
        "checkpoints/abc123xy/step-{s}",
    ),
    build_layout(
        "t5x",
        "checkpoint_{s}/[target.decoder.kernel/.zarray:json,target.decoder.kernel/0.0,state.param_states.v/0.0,checkpoint]",
        "checkpoint_{s}",
        after="checkpoint_2000.tmp-1700000000/[target.decoder.kernel/0.0,checkpoint]",
    ),
    build_layout(
        "nanochat",
        "d20/[model_{s:06}.pt,meta_{s:06}.json,optim_{s:06}_rank0.pt,optim_{s:06}_rank1.pt]",
        "d20/model_{s:06}.pt",
    ),
    build_layout(
        "ai-toolkit",
        "my_flux_v1_{s:09}.safetensors",
        "my_flux_v1_{s:09}.safetensors",
        before="config.yaml samples/1700000000__000000500_0.jpg",
        shared="optimizer.pt",
    ),
    build_layout(
        "onetrainer",
        "backup/2025-01-0{s}_10-00-00-backup-{s}00-{s}-0/[lora/lora.safetensors,optimizer/optimizer.pt,meta.json]",
        "backup/2025-01-0{s}_10-00-00-backup-{s}00-{s}-0",
        **_EPOCHS,
    ),
    build_layout(
        "dino",
        "checkpoint{s:04}.pth",
        "checkpoint.pth",
        steps=(0, 20, 40),
        shared="checkpoint.pth",
        after="log.txt",
        own=False,
    ),
    build_layout(
        "dinov2",
        "model_{s:07}.rank_[0,1].pth",
        "model_{s:07}.rank_0.pth",
        shared="last_checkpoint.rank_0:text:model_{s:07}.rank_0.pth last_checkpoint.rank_1:text:model_{s:07}.rank_1.pth",
        after="eval/training_{s}/teacher_checkpoint.pth",
    ),
    build_layout(
        "open-clip",
        "checkpoints/epoch_{s}.pt",
        "checkpoints/epoch_latest.pt",
        shared="checkpoints/epoch_latest.pt",
        own=False,
        **_EPOCHS,
    ),
    build_layout(
        "cyclegan",
        "{s}_net_[G_A,G_B,D_A,D_B].pth",
        "latest_net_G_A.pth",
        steps=(5, 10),
        shared="latest_net_[G_A,G_B,D_A,D_B].pth",
        own=False,
    ),
    build_layout("hifi-gan", "g_{s:08}:torch do_{s:08}:torch", "g_{s:08}", before="config.json"),
    build_layout("rvc", "[G,D]_{s}.pth", "G_{s}.pth", before="3_feature768/0_1.npy config.json", after="G_2000.pth"),
    build_layout(
        "edm",
        "network-snapshot-{s:06}.pkl training-state-{s:06}.pt",
        "network-snapshot-{s:06}.pkl training-state-{s:06}.pt",
        after="network-snapshot-002000.pkl",
    ),
    build_layout(
        "nnunet",
        "",
        "fold_1/checkpoint_latest.pth",
        before="fold_0/checkpoint_[best,final].pth fold_0/validation/case_001.[npz,pkl] fold_1/checkpoint_best.pth",
        shared="fold_1/checkpoint_latest.pth",
    ),
    build_layout(
        "paddleocr",
        "iter_epoch_{s}.[pdopt,pdparams,states:pickle]",
        "latest.pdparams",
        shared="latest.[pdopt,pdparams,states:pickle]",
        before="best_accuracy.[pdopt,pdparams,states:pickle]",
        own=False,
        **_EPOCHS,
    ),
    build_layout(
        "paddleseg",
        "iter_{s}/model.[pdparams,pdopt]",
        "iter_{s}",
        before="best_model/model.pdparams",
        after="iter_2000/model.pdparams",
    ),
    build_layout("skrl", "checkpoints/agent_{s}.pt", "checkpoints/agent_{s}.pt", after="checkpoints/best_agent.pt"),
    build_layout(
        "rl-games", "nn/last_Ant_ep_{s}_rew_{t}.53.pth", "nn/last_Ant_ep_{s}_rew_{t}.53.pth", before="nn/Ant.pth"
    ),
    build_layout(
        "sample-factory",
        "checkpoint_p0/checkpoint_{s:09}_{t}.pth",
        "checkpoint_p0/checkpoint_{s:09}_{t}.pth",
        before="checkpoint_p0/best_000000400_3200_reward_9.5.pth",
    ),
    build_layout(
        "ml-agents",
        "Walker/Walker-{s}.[pt,onnx]",
        "Walker/Walker-{s}.pt Walker/checkpoint.pt",
        steps=(499987, 999990, 1499960),
        shared="Walker/checkpoint.pt",
        after="Walker.onnx run_logs/training_status.json",
        own=False,
    ),
    build_layout(
        "dreamer",
        "ckpt/2025010{s}T101010F123456/[agent.pkl,step.pkl,replay.pkl,done:text:]",
        "ckpt/2025010{s}T101010F123456",
        shared="ckpt/latest:text:2025010{s}T101010F123456",
        before="replay/20250101T101010F1-abc-def-1024.npz",
        **_EPOCHS,
    ),
    build_layout(
        "td3",
        "models/TD3_Hopper_{s}_[critic,critic_optimizer,actor,actor_optimizer]:torch",
        "models/TD3_Hopper_{s}_actor",
        before="results/TD3_Hopper.npy",
    ),
    build_layout("spinning-up", "vars{s}.pkl pyt_save/model{s}.pt", "pyt_save/model{s}.pt", steps=(10, 20, 30))
    | {"needed": ["pyt_save/model30.pt"], "old": [], "saves": []},
    build_layout(
        "rlkit", "itr_{s}.pkl", "itr_{s}.pkl params.pkl", steps=(0, 20, 40), shared="params.pkl", before="variant.json"
    ),
    build_layout("opennmt", "model_step_{s}.pt", "model_step_{s}.pt", before="example.vocab.pt data.train.0.pt"),
    build_layout(
        "marian",
        "model.iter{s}.npz",
        "model.npz",
        shared="model.npz model.npz.[yml,optimizer.npz,progress.yml]",
        own=False,
    ),
    build_layout(
        "sockeye",
        "params.{s:05}:torch",
        "params.{s:05}",
        before="params.best:link:params.00003",
        shared="training_state/[params:torch,optimizer_last.pkl,bucket.pkl,random.pkl,training.pkl]",
        **_EPOCHS,
    ),
    build_layout("big-vision", "checkpoint.npz-{s}:npz", "checkpoint.npz", shared="checkpoint.npz", own=False),
    build_layout(
        "mlx-lm",
        "{s:07}_adapters.safetensors",
        "adapters.safetensors",
        before="adapter_config.json",
        shared="adapters.safetensors",
        needs="adapter_config.json",
        own=False,
    ),
    build_layout(
        "open-sora",
        "epoch0-global_step{s}/[model/pytorch_model-00001.bin:torch,model/pytorch_model.bin.index.json,ema.pt,optimizer/pytorch_optim-00001.bin:torch,lr_scheduler:torch,running_states.json,sampler:torch]",
        "epoch0-global_step{s}",
    ),
    build_layout(
        "spacy",
        "",
        "model-last",
        before="model-best/[config.cfg,ner/model,vocab/vectors]",
        shared="model-last/[config.cfg,meta.json,ner/model,ner/moves,vocab/vectors,tokenizer]",
    ),
    build_layout(
        "darknet",
        "backup/yolov4-obj_{s}.weights",
        "backup/yolov4-obj_last.weights",
        shared="backup/yolov4-obj_last.weights",
        own=False,
    ),
    build_layout(
        "caffe",
        "lenet_iter_{s}.[caffemodel,solverstate]",
        "lenet_iter_{s}.[caffemodel,solverstate]",
        after="lenet_iter_2000.caffemodel",
    ),
    build_layout(
        "xtuner",
        "iter_{s}.pth/[mp_rank_00_model_states.pt,bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt]",
        "iter_{s}.pth",
        shared="last_checkpoint:text:/work_dirs/a/iter_{s}.pth",
    ),
    build_layout(
        "lingua",
        "checkpoints/{s:010}/"
        + _DCP
        + " checkpoints/{s:010}/[params.json,train_state_00000.json,train_state_00001.json]",
        "checkpoints/{s:010}",
        after="checkpoints/0000002000/" + _DCP,
    ),
    build_layout("kair", "models/{s}_[G,E,optimizerG].pth", "models/{s}_G.pth", after="models/2000_G.pth"),
    build_layout("wenet", "epoch_{s}.[pt,yaml]", "epoch_{s}.pt", before="init.[pt,yaml] train.yaml", **_EPOCHS),
    build_layout(
        "coqui",
        "checkpoint_{s}.pth",
        "checkpoint_{s}.pth",
        before="config.json speakers.pth best_model_812.pth best_model.pth",
    ),
    build_layout(
        "slowfast", "checkpoints/checkpoint_epoch_{s:05}.pyth", "checkpoints/checkpoint_epoch_{s:05}.pyth", **_EPOCHS
    ),
    build_layout(
        "allennlp",
        "[model_state,training_state]_e{s}_b0.th:torch",
        "[model,training]_state_e{s}_b0.th",
        before="best.th:torch vocabulary/tokens.txt",
        **_EPOCHS,
    ),
    build_layout(
        "openpi-pytorch",
        "{s}/[model.safetensors,optimizer.pt,metadata.pt,assets/norm_stats.json]",
        "{s}",
        after="tmp_2000/model.safetensors",
    ),
    build_layout(
        "openvla-oft",
        "openvla-7b+libero+b8+lr-0.0005--{s}_chkpt/[lora_adapter/adapter_model.safetensors,action_head--{s}_checkpoint.pt,dataset_statistics.json]",
        "openvla-7b+libero+b8+lr-0.0005--{s}_chkpt",
    ),
    build_layout(
        "cosmos",
        "checkpoints/iter_{s:09}/[model,optim,scheduler,trainer]/" + _DCP,
        "checkpoints/iter_{s:09}",
        shared="checkpoints/latest_checkpoint.txt:text:iter_{s:09}",
    ),
    build_layout(
        "cosmos-files",
        "checkpoints/iter_{s:09}[_model_mp_0.pt,_optimizer_mp_0.pt,_scheduler_mp_0.pt,.pt]",
        "checkpoints/iter_{s:09}[.pt,_model_mp_0.pt]",
        shared="checkpoints/latest_checkpoint.txt:text:iter_{s:09}.pt",
    ),
    build_layout(
        "nemo-rl",
        "step_{s}/[training_info.json,config.yaml,train_dataloader.pt] step_{s}/policy/[weights,optimizer]/" + _DCP,
        "step_{s}",
        after="tmp_step_2000/policy/weights/" + _DCP,
    ),
    build_layout(
        "prime-rl",
        "checkpoints/step_{s}/trainer/"
        + _DCP
        + " checkpoints/step_{s}/orchestrator/progress.pt weights/step_{s}/model.safetensors",
        "checkpoints/step_{s}",
        before="rollouts/step_1501/rank_0.pt",
    ),
    build_layout(
        "diffusion-pipe",
        "epoch{s}/[adapter_model.safetensors,adapter_config.json] global_step{t}/[layer_00-model_states.pt,mp_rank_00_model_states.pt]",
        "global_step{t}",
        shared="latest:text:global_step{t}",
        **_EPOCHS,
    )
    | {"needed": ["latest", "global_step24/mp_rank_00_model_states.pt"], "old": [], "saves": []},
    build_layout(
        "llama-cookbook",
        "fine-tuned-meta-llama/Llama-2-7b-hf/" + _DCP,
        "fine-tuned-meta-llama/Llama-2-7b-hf",
        steps=(1,),
    ),
    build_layout(
        "score-sde",
        "checkpoints/checkpoint_{s}.pth",
        "checkpoints-meta/checkpoint.pth",
        before="samples/iter_5000/sample.np",
        shared="checkpoints-meta/checkpoint.pth",
        own=False,
        **_EPOCHS,
    ),
    build_layout(
        "deepsdf",
        "[ModelParameters,OptimizerParameters,LatentCodes]/{s}.pth",
        "ModelParameters/{s}.pth",
        before="specs.json Logs.pth",
    ),
    build_layout(
        "monodepth2",
        "models/weights_{s}/[encoder,depth,pose_encoder,pose,adam].pth",
        "models/weights_{s}",
        before="models/opt.json",
        steps=(0, 1, 2),
    ),
    build_layout(
        "ray-train",
        "TorchTrainer_1a2b3_00000_0_2025-01-01_10-00-00/checkpoint_{s:06}/checkpoint.ckpt",
        "TorchTrainer_1a2b3_00000_0_2025-01-01_10-00-00/checkpoint_{s:06}",
        before="trainer.pkl tuner.pkl",
        **_EPOCHS,
    ),
    build_layout("mindspore", "rank_[0,1]/resnet-{s}_1875.ckpt:bytes", "rank_0/resnet-{s}_1875.ckpt", **_EPOCHS),
    build_layout(
        "textual-inversion",
        "learned_embeds-steps-{s}.safetensors checkpoint-{s}/[model.safetensors,optimizer.bin:torch,random_states_0.pkl:torch]",
        "checkpoint-{s}",
    )
    | {"needed": ["checkpoint-1500/optimizer.bin"], "old": [], "saves": []},
    build_layout("easylm", "streaming_train_state_{s} metadata_{s}.pkl dataset_{s}.pkl", "streaming_train_state_{s}"),
    build_layout(
        "two-seeds", "seed_2/[actor,critic]_{s}.pth", "seed_2/actor_{s}.pth", before="seed_1/[actor,critic]_700.pth"
    ),
    build_layout(
        "a-sweep",
        "",
        "bs32_epochs20/model.pt",
        before="bs32_epochs10/[model.pt,train.log] bs32_epochs20/[model.pt,train.log]",
    ),
    build_layout("an-ensemble", "", "model_[0,1,2]/model.pt", before="model_[0,1,2]/model.pt"),
    build_layout(
        "stable-audio",
        "run/a1b2c3d4/checkpoints/epoch=0-step={s}.ckpt",
        "run/a1b2c3d4/checkpoints/epoch=0-step={s}.ckpt",
        before="demo_cfg_3_00000500.wav",
    ),
    build_layout(
        "latent-diffusion",
        "checkpoints/trainstep_checkpoints/epoch=000000-step={s:09}.ckpt",
        "checkpoints/last.ckpt",
        shared="checkpoints/last.ckpt",
        own=False,
    ),
    build_layout(
        "audiocraft",
        "checkpoint_{s}.th:torch checkpoint_{s}.th.1:torch",
        "checkpoint.th",
        shared="checkpoint.th:torch checkpoint.th.1:torch",
        own=False,
        **_EPOCHS,
    ),
    build_layout(
        "f5-tts",
        "model_{s}.pt",
        "model_last.pt",
        before="pretrained_model_1250000.safetensors",
        shared="model_last.pt",
        own=False,
    ),
    build_layout("styletts2", "epoch_2nd_{s:05}.pth", "epoch_2nd_{s:05}.pth", before="first_stage.pth", **_EPOCHS),
    build_layout("bert-vits2", "models/[G,D,WD,DUR]_{s}.pth", "models/G_{s}.pth", after="models/[G,D]_2000.pth"),
    build_layout(
        "gpt-sovits",
        "SoVITS_weights/me_e{s}_s{t}.pth",
        "logs_s2/G_233333333333.pth",
        shared="logs_s2/[G,D]_233333333333.pth",
        own=False,
        **_EPOCHS,
    ),
    build_layout(
        "internlm",
        "{s}/[model_tp0_pp0.pt,model_tp1_pp0.pt,optimizer_tp0_pp0_zo0.pt,context.pt,sampler.pt,schedulder.pt,{s}.step:text:]",
        "{s}",
    ),
    build_layout(
        "colossal-llama",
        "epoch-0_step-{s}/[modeling/pytorch_model.bin:torch,optimizer/pytorch_optim.bin:torch,lr_scheduler:torch,running_states.json]",
        "epoch-0_step-{s}",
    ),
    build_layout(
        "maxtext",
        "checkpoints/{s}/[items/d/{s}ab,items/manifest.ocdbt,items/_METADATA:json,commit_success.txt]",
        "checkpoints/{s}",
    ),
    build_layout(
        "paxml",
        "checkpoints/checkpoint_{s:08}/[state/mdl_vars.params.w/0.0,state/checkpoint,metadata/metadata:json]",
        "checkpoints/checkpoint_{s:08}",
        after="checkpoints/tmp_1700000000.checkpoint_00002000/state/checkpoint",
    ),
    build_layout(
        "axlearn",
        "checkpoints/step_{s:08}/[gda/model/weight/0.0,gda/model/weight/.zarray:json,tf_0/input.index,index:json]",
        "checkpoints/step_{s:08}",
    ),
    build_layout("brax", "{s:012}/[d/{s}ab,manifest.ocdbt,_METADATA:json,ppo_network_config.json]", "{s:012}"),
    build_layout(
        "robomimic",
        "models/model_epoch_{s}.pth",
        "last.pth",
        before="models/model_epoch_50_Lift_success_0.9.pth",
        shared="last.pth last_bak.pth",
        own=False,
    )
    | {"needed": ["last.pth"], "latest": ["last.pth", "last_bak.pth"]},
    build_layout(
        "diffusion-policy",
        "checkpoints/epoch={s:04}-test_mean_score=0.{s}.ckpt",
        "checkpoints/latest.ckpt",
        shared="checkpoints/latest.ckpt",
        own=False,
    ),
    build_layout(
        "dopamine",
        "checkpoints/[ckpt.{s}:pickle,tf_ckpt-{s}.pt,sentinel_checkpoint_complete.{s}:text:done,add_count_ckpt.{s}.gz,$store$_action_ckpt.{s}.gz]",
        "checkpoints/[ckpt.{s},tf_ckpt-{s}.pt]",
        **_EPOCHS,
    ),
    build_layout("muzero", "", "model.checkpoint", shared="model.checkpoint:torch replay_buffer.pkl"),
    build_layout("stargan", "models/{s}-[G,D].ckpt", "models/{s}-G.ckpt", before="samples/500-images.jpg"),
    build_layout("stargan-v2", "{s:06}_[nets,nets_ema,optims].ckpt", "{s:06}_nets.ckpt", after="002000_nets.ckpt"),
    build_layout(
        "munit", "checkpoints/[gen,dis]_{s:08}.pt", "checkpoints/gen_{s:08}.pt", shared="checkpoints/optimizer.pt"
    ),
    build_layout("sr3", "checkpoint/I{s}_E{t}_[gen,opt].pth", "checkpoint/I{s}_E{t}_gen.pth"),
    build_layout(
        "edm2", "network-snapshot-{s:07}-[0.050,0.100].pkl training-state-{s:07}.pt", "training-state-{s:07}.pt"
    )
    | {"needed": ["training-state-0001500.pt"], "old": [], "saves": []},
    build_layout(
        "consistency-models",
        "[ema_0.999_{s:06},ema_0.9999_{s:06},opt{s:06},target_model{s:06},model{s:06}].pt",
        "model{s:06}.pt",
    ),
    build_layout("nerf-pytorch", "{s:06}.tar", "{s:06}.tar", before="args.txt testset_000500/000.png"),
    build_layout("gsplat", "ckpts/ckpt_{s}_rank[0,1].pt stats/train_step{s}_rank0.json", "ckpts/ckpt_{s}_rank0.pt")
    | {
        "needed": ["ckpts/ckpt_1500_rank1.pt"],
        "removable": [f"ckpts/ckpt_{s}_rank{r}.pt" for s in (500, 1000) for r in (0, 1)],
        "saves": [],
    },
    build_layout("ignite", "checkpoint_{s}.pt", "checkpoint_{s}.pt", after="best_model_3_accuracy=0.9312.pt"),
    build_layout("mace", "checkpoints/water_run-123_epoch-{s}.pt", "checkpoints/water_run-123_epoch-{s}.pt", **_EPOCHS),
    build_layout(
        "deepmd",
        "model.ckpt-{s}.pt",
        "model.ckpt-{s}.pt model.ckpt.pt",
        shared="model.ckpt.pt:link:model.ckpt-{s}.pt checkpoint:text:model.ckpt-{s}.pt",
    ),
    build_layout(
        "keras-backup",
        "",
        "backup/latest.weights.h5",
        shared="backup/latest.weights.h5:torch backup/training_metadata.json",
    ),
    build_layout(
        "modalities",
        "eid_2025-01-01__10-00-00_ab12cd34-[model,optimizer]-seen_steps_{s}-seen_tokens_{t}-target_steps_9000.bin:torch",
        "eid_2025-01-01__10-00-00_ab12cd34-model-seen_steps_{s}-seen_tokens_{t}-target_steps_9000.bin",
        shared="last_checkpoint_info.json",
    ),
    _build_layout_without_checkpoints("episodes", "episodes/episode_{s}.npz replay/{s}.pkl rollout_step_{s}.pkl"),
    _build_layout_without_checkpoints(
        "results", "results/epoch_{s}.pkl results_{s}.npz eval/step_{s}/[scores.pkl,samples.npz] submission_{s}.zip:npz"
    ),
    _build_layout_without_checkpoints(
        "data",
        "data/train-{s:06}.[npz,bin,tar] cache/{s:08}/latents.pt features_{s:06}.msgpack shard_{s:06}.safetensors",
    ),
]
