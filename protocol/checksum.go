package protocol

import (
	"fmt"
	"hash/crc32"
)

// checksumBlock stays in a core's own cache. It is a multiple of the 4032 bytes that hash/crc32 takes at once on amd64,
// where any remainder is three times as slow.
const checksumBlock = 8 * 4032

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum computes a batch's CRC in step with another pass over its records, so that they come from memory only once.
type checksum struct {
	sum     uint32
	covered int
}

// follow covers the whole blocks that b has gained since the last call.
func (c *checksum) follow(b []byte) {
	if len(b)-c.covered >= checksumBlock {
		c.finish(b[:len(b)-(len(b)-c.covered)%checksumBlock])
	}
}

// finish covers the rest of b, and returns the CRC.
func (c *checksum) finish(b []byte) uint32 {
	c.sum, c.covered = crc32.Update(c.sum, castagnoli, b[c.covered:]), len(b)
	return c.sum
}

// verify covers the rest of b, and fails unless the CRC is the one claimed.
func (c *checksum) verify(b []byte, claimed uint32) error {
	if sum := c.finish(b); sum != claimed {
		return corrupt(fmt.Sprintf("the batch's CRC is %08x, but its bytes give %08x", claimed, sum))
	}
	return nil
}
