package proxy

import (
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/protocol"
)

// introduction is what a connection has told the diagnosis of its client, so that each thing is told once.
type introduction struct {
	who observe.Client
	// versions holds one more than the latest version of each API, and 0 before its first use.
	versions [kmsg.MaxKey + 1]uint8
	at       time.Time
}

// introduce runs on the reader, for each request.
func (c *conn) introduce(r *request, header protocol.RequestHeader) {
	const repeatAfter = 5 * time.Minute // a client that has been idle may have been forgotten
	in := &c.introduction
	if r.key > kmsg.MaxKey {
		return
	}
	if in.who.ID != r.clientID || r.produce != nil && r.produce.readAt.Sub(in.at) > repeatAfter {
		in.who.ID, in.versions = r.clientID, [len(in.versions)]uint8{}
	}
	if in.versions[r.key] == uint8(r.version+1) {
		return
	}
	if r.key == kmsg.ApiVersions && r.version >= 3 {
		in.who.Software, in.who.SoftwareVersion = protocol.ClientSoftware(r.frame.B, header)
	}
	in.versions[r.key], in.who.Host, in.at = uint8(r.version+1), c.peerHost, time.Now()
	c.proxy.diagnosis.Request(in.who, r.key, r.version, in.at)
}
