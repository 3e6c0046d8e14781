"""The packages that are known by name."""

# Kineto strips `sys.path` from file names, so an installed package looks like the user's own.
LIBRARIES = frozenset(
    """accelerate albumentations apex bitsandbytes catalyst click colossalai cv2 datasets deepspeed
    detectron2 dgl diffusers einops fairscale fastai fbgemm_gpu filelock flash_attn fsspec functorch
    huggingface_hub hydra ignite ipykernel IPython jinja2 kornia librosa lightning lightning_fabric
    lightning_utilities matplotlib megatron mlflow mmcv mmengine monai networkx numpy omegaconf
    optree packaging pandas peft PIL pluggy psutil pyarrow pydantic pytest _pytest pytorch_lightning
    ray requests rich safetensors scipy sentence_transformers sglang sklearn sympy tensorboard
    tensordict timm tokenizers torch torch_geometric torchao torchaudio torchblame torchdata
    torchmetrics torchrec torchrl torchtext torchvision tornado tqdm traitlets transformer_engine
    transformers triton trl typing_extensions urllib3 vllm wandb xformers zmq""".split()  # noqa: SIM905
)
