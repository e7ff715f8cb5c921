package client

import (
	"encoding/binary"
	"io"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/observe"
	"github.com/batchfit/batchfit/internal/produce"
	"github.com/batchfit/batchfit/internal/route"
	"github.com/batchfit/batchfit/protocol"
)

// This file tells the route what it needs of a new client, and the monitor how far clients get from their bootstrap.

// firstClientID reads the first request as far as its client id, and keeps those bytes for the reader.
func (c *Conn) firstClientID() string {
	const beforeClientID = 4 + 2 + 2 + 4 + 2
	_ = c.socket.SetReadDeadline(time.Now().Add(handshakeTimeout))
	read := func(n int) bool {
		start := len(c.readAhead)
		c.readAhead = append(c.readAhead, make([]byte, n)...)
		got, err := io.ReadFull(c.socket, c.readAhead[start:])
		c.readAhead = c.readAhead[:start+got]
		return err == nil
	}
	if read(beforeClientID) {
		length := int(int16(binary.BigEndian.Uint16(c.readAhead[beforeClientID-2:])))
		read(min(max(length, 0), observe.MaxText))
	}
	if _ = c.socket.SetReadDeadline(time.Time{}); c.stopped.Load() { // Stop may have set a deadline meanwhile
		_ = c.socket.SetReadDeadline(time.Now())
	}
	return string(c.readAhead[min(beforeClientID, len(c.readAhead)):])
}

func (c *Conn) isBootstrap() bool {
	return c.route.Entry() == route.BootstrapPort || c.route.Entry() == route.BootstrapName
}

func readMetadataRequest(r *reader, request *produce.Request, header protocol.RequestHeader) error {
	r.namesTopics.Store(protocol.NamesTopics(request.Frame.B, header))
	return nil
}

func toldAddress(b kmsg.MetadataResponseBroker) string { return route.JoinAddress(b.Host, b.Port) }

// noteTold takes the head of a Metadata response whose addresses have been rewritten. It reports whether the response may show
// that the client cannot reach a leader. With replicas, another may have that connection.
func (c *Conn) noteTold(resp *kmsg.MetadataResponse) (missesBroker bool) {
	const hurried = 3 * time.Second // no healthy client keeps refreshing so soon
	m, nth, now := c.shared.Monitor, int(c.metadataResponses.Add(1)), time.Now()
	since := now.Sub(time.Unix(0, c.refreshedAt.Swap(now.UnixNano())))
	if c.isBootstrap() && len(resp.Brokers) > 0 {
		m.Bootstraps.Told(c.identity(), c.peer, toldAddress(resp.Brokers[0]), nth, c.namesTopics.Load(), now)
	}
	return since < hurried && c.namesTopics.Load() && !m.Bootstraps.Replicated &&
		slices.ContainsFunc(resp.Brokers, func(b kmsg.MetadataResponseBroker) bool { return m.Leaders.IsMissed(toldAddress(b)) })
}

// noteLeaders takes all of such a response. An error in it is reason enough for a client to ask again.
func (c *Conn) noteLeaders(r *produce.Request) {
	const longest = 16 << 10 // as it is decoded outside the memory budget
	resp, leaders := kmsg.MetadataResponse{Version: r.Version}, map[int32]bool{}
	if len(r.Response.B) > longest || protocol.DecodeResponse(r.Response.B, &resp) != nil {
		return
	}
	for _, topic := range resp.Topics {
		if topic.ErrorCode != 0 {
			return
		}
		for _, partition := range topic.Partitions {
			if leaders[partition.Leader] = true; partition.ErrorCode != 0 {
				return
			}
		}
	}
	for _, b := range resp.Brokers {
		if leaders[b.NodeID] {
			c.shared.Monitor.Leaders.Wanted(c.identity(), toldAddress(b), time.Now())
		}
	}
}

// noteUse counts a client that produces or fetches at the bootstrap port as one that has reached its broker. At the bootstrap
// name that is a sign of a client that sends no server name.
func (c *Conn) noteUse(key kmsg.Key) {
	if c.route.Entry() == route.BootstrapPort && (key == kmsg.Produce || key == kmsg.Fetch) {
		c.shared.Monitor.Reached(c.host)
	}
}
