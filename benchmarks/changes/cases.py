"""The commands whose results are compared. Every release must understand them, so they use documented options alone."""

_SMALL = "--param layers=4"
_DECODE = "--param phase=decode --param batch=8"
_PREFILL = "--param seq_len=512"
_DEEPSEEK = "deepseek_v3 --soc 910_9382 --ep --param quant=w8a8"
_LOAD = "--random-input-len 300 --random-output-len 20 --num-prompts 24"

_NETWORKS = ("resnet50", "mobilenet_v2", "googlenet", "unet", "bert_base", "vit_b_16", "gpt2")
_OPERATORS = ("gemm", "conv2d", "max_pool", "attention", "softmax", "layer_norm", "transpose", "gather", "topk")
_CHIPS = ("910B2", "310P3", "910A", "310B4", "950PR")
_DECODERS = (
    "llama3_8b",
    "mixtral_8x7b",
    "qwen3_30b_a3b",
    "qwen3_next_80b_a3b",
    "qwen3_5_27b",
    "deepseek_v3_2",
    "glm5",
    "gemma3_27b",
    "gpt_oss_20b",
    "llama4_scout",
)

RUNS = [
    *(f"{model} --soc {chip}" for model in _NETWORKS for chip in _CHIPS[:2]),
    *(f"{model} --soc {chip}" for model in ("resnet18", "attention") for chip in _CHIPS[2:]),
    *(f"{model} --soc {chip}" for model in _OPERATORS for chip in _CHIPS[:2]),
    *(f"{model} {step} --allow-oversize" for model in _DECODERS for step in (_DECODE, f"{_PREFILL} {_SMALL}")),
    "resnet18 --fidelity exact",
    "resnet18 --soc 310P3 --param batch=32 --cache cold",
    "resnet18 --values --soc 310P3",
    "resnet18 --check-precision",
    "resnet18 --pp 2",
    "resnet18 --dp 2 --advise",
    "resnet50 --partition cost",
    "resnet50 --partition cost --soc 310P3",
    "bert_base --partition cost --param layers=2",
    "googlenet --streams 3 --launch eager",
    "gemm --param m=1~512 --run-shape a:64,4096",
    "collective --param op=all_reduce --param ranks=16",
    f"qwen3_0_6b {_DECODE}",
    f"qwen3_0_6b {_DECODE} --soc 310P3 --launch eager",
    f"qwen3_0_6b {_DECODE} --streams 2",
    f"qwen3_0_6b {_DECODE} --partition cost --param layers=8",
    f"qwen3_0_6b {_DECODE} --fidelity exact --param layers=8",
    "qwen3_0_6b --param layers=8 --param seq_len=8 --values",
    "qwen3_0_6b --param layers=8 --param seq_len=8 --values --tp 2 --pp 2",
    "qwen3_0_6b --param query_lens=1,1,200 --param kv_lens=900,40,700",
    "qwen3_0_6b --param seq_len=1~256 --param layers=8",
    f"qwen3_8b {_DECODE} --param quant=w4a16 --param kv_quant=int8 --param top_k=20",
    f"qwen3_8b {_PREFILL} --param quant=w8a8 --tp 2 --cache cold",
    f"qwen3_32b {_DECODE} --tp 2 --pp 4",
    f"qwen3_30b_a3b {_DECODE} --tp 2 --dp 2",
    f"qwen3_30b_a3b {_PREFILL} --tp 2 --dp 2 --ep",
    f"qwen3_30b_a3b {_DECODE} --tp 2 --ep --fidelity exact {_SMALL}",
    "llama3_70b --tp 4 --param seq_len=4096",
    f"llama3_70b {_DECODE}",
    f"{_DEEPSEEK} {_DECODE} --dp 256",
    f"{_DEEPSEEK} {_DECODE} --dp 4 --tp 4 --param draft_tokens=2",
    f"{_DEEPSEEK} {_PREFILL} --dp 2 --tp 8",
]

SERVING = [
    f"serve qwen3_8b {_LOAD}",
    f"serve qwen3_8b {_LOAD} --engine ideal --request-rate 20 --random-range-ratio 0.5",
    f"serve qwen3_8b {_LOAD} --tp 2 --pp 2 --enforce-eager",
    f"serve qwen3_8b {_LOAD} --prefill-tp 2 --kv-cache-tokens 2048 --random-prefix-len 256",
    f"serve qwen3_30b_a3b {_LOAD} --tp 2 --dp 2 --ep",
    f"serve qwen3_30b_a3b {_LOAD} --tp 2 --dp 2",
    f"serve qwen3_5_27b {_LOAD} --tp 2",
    f"serve gemma3_27b {_LOAD} --tp 2",
    f"serve {_DEEPSEEK} {_LOAD} --dp 4 --tp 4 --num-speculative-tokens 1 --acceptance-length 1.8",
    f"capacity qwen3_8b {_LOAD} --ttft-ms 500 --tpot-ms 30 --max-chips 2 --workers 0",
]

BATCHES = [
    "sweep resnet18 --vary l2.size_bytes=8MiB,128MiB --vary batch=1,4 --workers 0",
    f"sweep qwen3_0_6b {_LOAD} --vary max-num-seqs=4,16 --workers 0",
    "suite operators --workers 0",
]

CASES = [*(f"run {arguments}" for arguments in RUNS), *SERVING, *BATCHES]
