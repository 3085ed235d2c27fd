#!/usr/bin/env bash
# Inside the image: the demo, then two Horovod ranks on its data. Usage: self_test.sh cpu|gpu FOLDER
set -euo pipefail

export CUDA_VISIBLE_DEVICES=
out=$2
horovodrun --check-build | tee "$out/build.log"
[ "$1" = cpu ] || grep -q '\[X\] NCCL' "$out/build.log"

uniter demo --output_dir "$out/demo"
horovodrun -np 2 python scripts/pretrain.py --model_config tiny --output_dir "$out/ranks" \
    --train_datasets "{\"db\": \"$out/demo/data/train_db\", \"img\": \"$out/demo/data/img_db\", \"tasks\": \"mlm\"}" \
    --train_batch_size 1024 --learning_rate 2e-3 --num_train_steps 60 --log_steps 10 |
    tee "$out/ranks.log"
grep -q "2 ranks under Horovod" "$out/ranks.log"
python - "$out/ranks/metrics.jsonl" <<'PYTHON'
import json, sys

first, *_, last = (json.loads(line)["loss"] for line in open(sys.argv[1]))
sys.exit(0 if last < 0.8 * first else f"The loss only went from {first:.2f} to {last:.2f}.")
PYTHON
