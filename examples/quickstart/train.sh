# Stands in for a trainer. On the first attempt one rank pretends that its GPU has failed.
echo "rank $OUTRIDER_NODE_RANK of $OUTRIDER_NODES on $OUTRIDER_NODE"
if [ "$OUTRIDER_ATTEMPT" = 1 ] && [ "$OUTRIDER_NODE_RANK" = 1 ]; then
    echo "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    exit 1
fi
echo "loss=2.1"
