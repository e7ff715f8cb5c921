package client

import (
	"encoding/binary"
	"io"
	"net"
	"strconv"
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
	if r.isBootstrap() && protocol.NamesTopics(request.Frame.B, header) {
		r.namesTopics.Store(true)
	}
	return nil
}

// noteTold takes a Metadata response whose addresses have been rewritten.
func (c *Conn) noteTold(resp *kmsg.MetadataResponse) {
	if c.isBootstrap() && len(resp.Brokers) > 0 {
		told := net.JoinHostPort(resp.Brokers[0].Host, strconv.Itoa(int(resp.Brokers[0].Port)))
		c.shared.Monitor.Bootstraps.Told(c.identity(), c.peer, told, c.namesTopics.Load(), time.Now())
	}
}

// noteUse counts a client that produces or fetches at the bootstrap port as one that has reached its broker. At the bootstrap
// name that is a sign of a client that sends no server name.
func (c *Conn) noteUse(key kmsg.Key) {
	if c.route.Entry() == route.BootstrapPort && (key == kmsg.Produce || key == kmsg.Fetch) {
		c.shared.Monitor.Reached(c.host)
	}
}
