#!/usr/bin/env bash
# Trains two tasks across two network namespaces, kills one worker, and resumes. Needs root and iproute2.
# Run: benchmarks/two_hosts.sh WORK_FOLDER
set -euo pipefail
mkdir -p "$1" && cd "$1"
python -c "
from pathlib import Path
from condgen.demo import write_job
for job in ('translate', 'describe'): write_job(job, Path(job))"
cat > two.yaml <<END
decoders: {english: {type: lstm, hidden: 64, copy: true}}
tasks:
  translate: {data: {source: translate/train.ko, target: translate/train.en}, encoder: text, decoder: english}
  describe: {data: {path: describe/train.csv, source: "*", target: report}, encoder: table, decoder: english}
train: {steps: 200, batch_tokens: 200, save_every: 20}
END

trap 'ip netns delete condgen$$-0; ip netns delete condgen$$-1' EXIT
for host in 0 1; do ip netns add condgen$$-$host; done
ip link add wire netns condgen$$-0 type veth peer name wire netns condgen$$-1
for host in 0 1; do
  ip -n condgen$$-$host address add 10.77.0.$((host + 1))/24 dev wire
  ip -n condgen$$-$host link set wire up
  ip -n condgen$$-$host link set lo up
done

start() {  # each host has its own output folder, as if they shared no disk
  for host in 0 1; do
    GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 ip netns exec condgen$$-$host torchrun --nnodes 2 --node-rank $host \
      --master-addr 10.77.0.1 --master-port 29500 -m condgen train two.yaml --out "$1-$host" --resume 2>> "$1-$host.log" &
    agents[host]=$!
  done
}

start unbroken && wait "${agents[@]}"
start killed
until [ -e killed-0/checkpoint.safetensors ]; do sleep 0.1; done
kill -KILL $(pgrep -P "${agents[1]}")
wait "${agents[@]}" || true
grep "^error" killed-0.log
start killed && wait "${agents[@]}"
grep "step 200" killed-0.log
cmp unbroken-0/weights.safetensors killed-0/weights.safetensors && echo "The weights equal an unbroken run's."
