//go:build go1.23

package kvferry_test

import (
	"bytes"
	"testing"

	. "kvferry"
)

func TestARangeLoopClosesEachTensorButNotItsPlace(t *testing.T) {
	var sets []*Tensors
	var kept Placement
	for tensors, err := range streamRows(t, hostContext(t), TierSystem).All(ctx) {
		check(err)
		equal(t, bytes.Equal(contents(tensors, 0), row(len(sets))), true)
		if len(sets) == 1 {
			kept = must(tensors.Place(0))
		}
		sets = append(sets, tensors)
	}
	equal(t, len(sets), rowCount)
	for _, tensors := range sets {
		fails(t, errorOf(tensors.Tensor(0)), ErrClosed, "")
	}
	equal(t, bytes.Equal(must(closeLater(t, kept.Buffer).Bytes())[kept.Offset:][:rowBytes], row(1)), true)
}

func TestLeavingARangeLoopClosesTheStream(t *testing.T) {
	stream := streamRows(t, hostContext(t), TierSystem)
	for range stream.All(ctx) {
		break
	}
	fails(t, errorOf(stream.Next(ctx)), ErrClosed, "")
}

func TestARangeLoopEndsWithItsFirstError(t *testing.T) {
	var outcomes []error
	for _, err := range streamWithALostFile(t).All(ctx) {
		outcomes = append(outcomes, err)
	}
	equal(t, len(outcomes) == 2 && outcomes[0] == nil, true)
	fails(t, outcomes[1], ErrNotFound, "lost.safetensors")
}
