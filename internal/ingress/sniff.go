package ingress

import (
	"encoding/binary"
	"net"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/internal/socket"
	"github.com/batchfit/batchfit/protocol"
)

// Protocol is what a client's first bytes look like.
type Protocol uint8

// The protocols.
const (
	// Silent is that of a client that has not sent enough to tell.
	Silent Protocol = iota
	Kafka
	TLS
	Other
)

// Sniff waits for a client's first bytes, and leaves them to be read.
func Sniff(conn net.Conn, patience time.Duration) (p Protocol) {
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	_ = socket.Peek(conn, headerBytes, func(start []byte) bool { // the connection's next reader meets a failure too
		p = protocolOf(start)
		return p != Silent
	})
	_ = conn.SetReadDeadline(time.Time{})
	return p
}

// headerBytes covers a request's length, API key, version, correlation id and the length of its client id.
const headerBytes = 4 + 2 + 2 + 4 + 2

func protocolOf(start []byte) Protocol {
	const tlsHandshake, longestRequest, newestVersion = 0x16, 256 << 20, 100
	switch {
	case start[0] == tlsHandshake && len(start) >= 4 && frame.IsTLS(start):
		return TLS
	case start[0] == tlsHandshake && len(start) < 4:
		return Silent
	case int(start[0]) > longestRequest>>24:
		return Other
	case len(start) < headerBytes:
		return Silent
	}
	length, key, version := int(binary.BigEndian.Uint32(start)), binary.BigEndian.Uint16(start[4:]), binary.BigEndian.Uint16(start[6:])
	clientID := int(int16(binary.BigEndian.Uint16(start[12:])))
	if protocol.IsGSSToken(start) || key <= kmsg.MaxKey && version < newestVersion && clientID >= -1 && headerBytes-4+max(clientID, 0) <= length {
		return Kafka
	}
	return Other
}
