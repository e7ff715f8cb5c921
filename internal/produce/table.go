package produce

import (
	"hash/maphash"
	"math/bits"
	"slices"
	"sync"
)

// This file holds the memory of a request's partitions, and finds them by name.

// maxReused is the most partitions that a request may have for its memory to be used again.
const maxReused = 1<<len(spareRequests) - 1

// spareRequests holds cleared requests by the bit length of their capacity, so that none takes twice the memory that it needs.
var spareRequests [12]sync.Pool

var nameSeed = maphash.MakeSeed()

// newProduceRequest returns a request with space for so many partitions, which are zero.
func newProduceRequest(partitions int) (p *produceRequest) {
	if partitions <= maxReused {
		p, _ = spareRequests[bits.Len(uint(partitions)/2)].Get().(*produceRequest)
	}
	if p == nil || cap(p.partitions) < partitions {
		p = &produceRequest{partitions: make([]partition, 0, partitions)}
	}
	return p
}

// recycle lets a later request use the memory, unless something may still point into it.
func (p *produceRequest) recycle() {
	if !p.linked && cap(p.partitions) <= maxReused {
		clear(p.partitions)
		*p = produceRequest{partitions: p.partitions[:0], slots: p.slots[:0]}
		spareRequests[bits.Len(uint(cap(p.partitions))/2)].Put(p)
	}
}

// checkNames notes whether a partition is named twice. It is not if one topic's partitions ascend, as they mostly do.
func (p *produceRequest) checkNames() {
	for i := 1; i < len(p.partitions); i++ {
		if b, before := &p.partitions[i].name, &p.partitions[i-1].name; b.Index <= before.Index || !sameTopic(b, before) {
			p.index()
			return
		}
	}
}

// index fills the hash table. Of partitions with the same name it keeps the last.
func (p *produceRequest) index() {
	size := 2 << bits.Len(uint(len(p.partitions)))
	p.slots = slices.Grow(p.slots, size)[:size]
	clear(p.slots)
	for i := range p.partitions {
		slot := p.slotOf(&p.partitions[i].name)
		p.repeatsPartition, *slot = p.repeatsPartition || *slot != 0, int32(i+1)
	}
}

func (p *produceRequest) slotOf(name *partitionName) *int32 {
	hash := maphash.Comparable(nameSeed, name.Index) ^ maphash.String(nameSeed, name.Topic)
	if name.Topic == "" {
		hash ^= maphash.Bytes(nameSeed, name.TopicID[:])
	}
	for ; ; hash++ {
		if slot := &p.slots[hash&uint64(len(p.slots)-1)]; *slot == 0 || p.partitions[*slot-1].name == *name {
			return slot
		}
	}
}

// find returns the partition of that name, or nil. Brokers respond in any order, but often at the position given.
func (p *produceRequest) find(name *partitionName, position int) *partition {
	if position < len(p.partitions) && p.partitions[position].name == *name {
		return &p.partitions[position]
	}
	if len(p.slots) == 0 {
		p.index()
	}
	if slot := *p.slotOf(name); slot != 0 {
		return &p.partitions[slot-1]
	}
	return nil
}
