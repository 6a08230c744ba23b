#!/bin/sh
# A job that keeps its own record: fault_job.sh FOLDER INDEX
# It runs until FOLDER/gate exists, and then ends as FOLDER/INDEX.kind says.
cd "$1" || exit
index=$2
mark() { echo "$1 $index $SLURM_JOB_ID $$" >>marks; }

assertion() {
    cat <<TEXT
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 88, in <module>
[rank1]:     assert batch.shape[0] == 32, "short batch"
[rank1]: AssertionError: short batch
TEXT
}

nccl_error() {
    cat <<TEXT
[rank0]: Traceback (most recent call last):
[rank0]:   File "train.py", line 91, in <module>
[rank0]:     dist.all_reduce(loss)
[rank0]: torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:268, remote process exited or there was a network error, NCCL version 2.21.5
[rank0]: ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.
[rank0]: Last error:
[rank0]: $1
TEXT
}

mark start
until [ -e gate ]; do sleep 0.5; done
case $(cat "$index.kind") in
    assertion)
        assertion >&2
        mark bug
        exit 1
        ;;
    assertion-then-nccl)
        { assertion && nccl_error "socketProgress: Connection closed by remote peer n2<40312>"; } >&2
        mark bug
        exit 1
        ;;
    nccl-once)
        if ! grep -q "^fault $index " marks; then
            nccl_error "NET/IB: Got completion from peer 192.0.2.7<40312> with status=12 opcode=0 len=0 vendor err 129 (Recv)" >&2
            mark fault
            exit 1
        fi
        ;;
esac
mark done
