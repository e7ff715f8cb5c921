package split

import "github.com/batchfit/batchfit/internal/buffer"

// encode leaves a run in out, and counts the memory for that against the budget. It reports whether it did.
func (c *Cutter) encode(from, to int) bool {
	need := c.MaxEncodedSize(from, to)
	c.out.Release()
	c.out, c.last = nil, Piece{}
	if !c.count(buffer.Capacity(need) + c.EncodingBytes(from, to)) {
		return false
	}
	c.out = buffer.Get(need)
	c.out.B = c.AppendBatch(c.out.B, from, to)
	if loose := c.out; buffer.Capacity(len(loose.B)) < cap(loose.B)/2 { // it is held for as long as the broker takes
		c.out = buffer.Get(len(loose.B))
		c.out.B = append(c.out.B, loose.B...)
		loose.Release()
	}
	c.count(min(cap(c.out.B), c.counted))
	return true
}

// count makes the budget hold so many bytes for encoding. A piece that is to be sent is made even if the budget fails,
// which the proxy's does not once a batch is open.
func (c *Cutter) count(bytes int) bool {
	if bytes = max(bytes, c.promised); bytes < c.counted {
		c.Give(c.counted - bytes)
	} else if bytes > c.counted {
		if err := c.Take(bytes - c.counted); err != nil {
			c.starved = err
			return !c.onlyMeasures
		}
	}
	c.counted = bytes
	return true
}
