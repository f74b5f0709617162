#!/usr/bin/env bash
# Trains every method's quick preset for the same time on one core, and copies the results here.
# Two run at a time. Finished runs under WORK (default: runs) are reused.
set -euo pipefail
export here work scenes OMP_NUM_THREADS=1
here=$(dirname "$0")
work=${1:-runs}
scenes=${2:-$work/scenes}
relightbench data render "$scenes" --scenes 330 --validation 30 --size 128

train() {
    local track=$1 name=$2
    shift 2
    relightbench train-baseline "${@:-$name}" --name "$name" --track "$track" --preset quick \
        --budget 30s --device cpu --data "$scenes" --out "$work/track$track/$name"
    mkdir -p "$here/track$track/$name"
    cp "$work/track$track/$name/result.json" "$here/track$track/$name/"
}
export -f train

{
    printf '3 %s\n' gain-field copy white-balance cfrn nrunet drnir sa-ae dednet latent-intrinsics
    printf '1 %s\n' gain-field copy white-balance unet pix2pix shadadv bpae drn retinex-net \
        wdrn cfrn nrunet drnir dmshn hypervision eunit ian nafnet retinexformer uformer
    echo 1 retinex-net-relighting retinex-net --set relighting=true
    printf '2 %s\n' gain-field random constant dpenet i-resnet lightnet efficientnet
} | xargs -P 2 -L 1 bash -ec 'train "$@"' train
