#!/usr/bin/env bash
# On each machine:  torchrun.sh NODES NODE_RANK FIRST_HOST --config ds.json
exec torchrun --nnodes "$1" --node-rank "$2" --master-addr "$3" --master-port "${MASTER_PORT:-29500}" \
    --nproc-per-node "${RANKS_PER_NODE:-gpu}" --module deepspeed_rl "${@:4}"
