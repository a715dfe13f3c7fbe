#!/usr/bin/env bash
# On each machine:  deepspeed.sh HOSTFILE NODE_RANK FIRST_HOST --config ds.json
# HOSTFILE has a line for each machine, such as "gpu-1 slots=8". With pdsh and ssh between the machines, one command on
# the first is enough:  deepspeed --hostfile HOSTFILE --module deepspeed_rl --config ds.json
exec deepspeed --hostfile "$1" --no_ssh --node_rank "$2" --master_addr "$3" --master_port "${MASTER_PORT:-29500}" \
    --module deepspeed_rl "${@:4}"
