"""The words that occur in the names of checkpoints, and of files that resemble checkpoints."""


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def parse_suffixes(text: str) -> tuple[str, ...]:
    """Return each space-separated word in `text` as a file suffix, with a leading dot."""
    return tuple(f".{suffix}" for suffix in text.split())


EPOCH = _parse_words("epoch ep e epo episode round")
STEP = _parse_words("step globalstep gs iter iteration itr it update ba")
COUNTED = _parse_words("epochs steps iters iterations updates episodes timesteps")  # As in `1000_steps`.
PROGRESS = EPOCH | STEP | COUNTED
LAST = _parse_words("last latest final current recent newest")
LABELS = LAST | {"best"}
CONSUMED = _parse_words("samples tokens frames")  # `step=10-samples=640` states the same progress twice.
UNFINISHED = _parse_words("tmp temp incomplete unfinished")
CHECKPOINT = _parse_words("checkpoint checkpoints ckpt ckpts chkpt chkpnt ckp snapshot snapshots")
MODEL = CHECKPOINT | _parse_words("model models weights net network params parameters")

# A number after one of these is a setting, as in `seed_42`, and not progress.
RUN_SETTING = COUNTED | _parse_words(
    "seed fold split cv run trial exp experiment version v job id task stage phase top bs size batchsize lr wd dim "
    "hidden layers depth width heads patch len length res scale class classes k x subject rep repeat variant config"
)
# A number after one of these is not progress either, although `agent0` and `agent1` may be saved by one run.
SETTING = RUN_SETTING | _parse_words("agent client member worker gpu node layer level")
ARCHITECTURE = _parse_words(
    "resnet resnext wrn vgg densenet efficientnet mobilenet inception convnext vit deit swin bert roberta gpt llama "
    "yolo yolov lstm gru mlp cnn tiny small base large huge b l"
)
MODEL_SIZES = _parse_words("1 2 3 4 5 7 8 11 13 14 16 18 19 28 32 34 50 56 101 110 121 152 161 169 201 224 256 384 512")
RANK = _parse_words("rank tp pp dp mp shard part")

# Components of one training state that are saved separately. An optimizer alone is not a checkpoint.
OPTIMIZER = _parse_words("optim optims optimizer optimizers optimiser scheduler sched scaler criterion")
STATE = OPTIMIZER | _parse_words(
    "opt amp state states rng random replay buffer dataloader loader sampler trainer progress "
    "normalizer vecnormalize rms"
)
NOTES = _parse_words("meta metadata config args info extra done complete completed success")
MAIN_NETWORK = _parse_words("g netg gen generator actor policy encoder enc student unet")
# None of these is trained alone: `critic_500.pt` is never a run of its own.
SECOND_NETWORK = _parse_words("d netd do dis disc discriminator critic value target ema dur")
COMPONENT = (
    OPTIMIZER
    | MAIN_NETWORK
    | SECOND_NETWORK
    | _parse_words("opt amp decoder dec teacher vae backbone head classifier text trainer")
)
# Names of trained networks. `text`, `target`, `value` and `head` name data as often.
NETWORKS = (COMPONENT - _parse_words("text target value head")) | _parse_words("lora adapter adapters agent")
TRAINED = MODEL | NETWORKS
GENERIC = MODEL | _parse_words("state states dict pytorch")  # `pytorch_model` says no more than `model`.
# Words that any trainer may write. Other words are custom, as `cats` is in `cats_optim_step_5`.
COMMON = GENERIC | COMPONENT | STATE | NOTES | RANK | PROGRESS | _parse_words("train training lr data dataset")

METRIC = _parse_words(
    "loss acc accuracy auc auroc f map ap iou miou dice score metric error err wer cer bleu rouge ppl perplexity psnr "
    "ssim fid mae mse rmse epe reward rew precision recall top val valid validation eval test dev"
)

RESULTS = _parse_words(
    "pred preds prediction predictions logits probs activations acts grad grads gradients labels targets outputs "
    "results stats"
)
NEVER_WEIGHTS = RESULTS | _parse_words("rng random tokenizer vocab args replay buffer")
DATA = _parse_words(
    "data dataset datasets shard shards chunk chunks part batch batches cache cached feat feats feature features emb "
    "embed embeds embedding embeddings latent latents sample samples tokens image images img processed preprocessed "
    "transitions trajectories demos"
)
REPORTS = RESULTS | _parse_words(
    "eval evals evaluation evaluations result metrics scores log logs history sample samples rollout rollouts vis plots"
)
# Output for people to read. No trainer resumes from these files.
REPORT_SUFFIXES = parse_suffixes("png jpg jpeg gif svg pdf webp mp4 avi wav flac ply obj csv tsv log out html md")
# 501 files called `graph_N.pt` are a data set. With a name such as `epoch_N.pkl`, it takes 20,001.
MAX_FILES_WITHOUT_HINT = 500
MAX_CHECKPOINT_FILES = 20_000
# Directories of third-party weights, or of files that merely share a suffix with weights.
IGNORED_DIRECTORIES = _parse_words(".git .cache .ipynb_checkpoints __pycache__ node_modules site-packages pretrained")
