#!/usr/bin/env bash
# How often `ringleader compare`, and criterion's own --baseline with the same time, report a change.
# Run it while the machine has other work:
#
#     benches/noise/measure.sh identical|slower ROUNDS
#
# Each round prints a line for each of three benchmarks: the builds, the benchmark, the load average,
# the seconds that were used, our verdict, criterion's verdict, and our ratio.
set -euo pipefail
cd "$(dirname "$0")/../.."
export LC_ALL=C
builds=$1 rounds=$2
target=${CARGO_TARGET_DIR:-target}
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

build() {
    cargo build --quiet --release -p ringleader-benches --example workload
    cp "$target/release/examples/workload" "$folder/$1"
}
cargo build --quiet -p ringleader-cli
build old
case $builds in
identical) build new ;;
slower) MORE_WORK=1 build new ;;
*) echo "expected identical or slower" >&2 && exit 2 ;;
esac

# Half of the time, divided as criterion's defaults are. Its analysis comes on top.
criterion() {
    CRITERION_HOME=$folder/criterion "$folder/$1" --bench --noplot --noise-threshold 0.02 \
        --warm-up-time $((millis * 3 / 16))e-3 --measurement-time $((millis * 5 / 16))e-3 \
        "$2" old --exact "$name" 2>/dev/null
}

for _ in $(seq "$rounds"); do
    for name in arithmetic hashing sorting; do
        began=$(date +%s%3N)
        ours=$("$target/debug/ringleader" compare "$folder"/{old,new} "$name" 2>/dev/null) || true
        millis=$(($(date +%s%3N) - began))
        criterion old --save-baseline >/dev/null
        case $(criterion new --baseline) in
        *"has regressed"*) theirs=slower ;;
        *"has improved"*) theirs=faster ;;
        *) theirs=same ;;
        esac
        read -r load _ </proc/loadavg
        read -r verdict ratio < <(awk 'NR == 2 { print $NF, $4 }' <<<"$ours")
        printf '%s %s %s %.1f %s %s %s\n' "$builds" "$name" "$load" "${millis}e-3" "$verdict" $theirs "$ratio"
    done
done
