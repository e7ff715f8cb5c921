package kafkatest

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/socket"
)

// Patience is how long a test waits for something that should happen at once.
const Patience = 30 * time.Second

// Response is the broker's verdict on one partition.
type Response = kmsg.ProduceResponseTopicPartition

// Client sends exactly the requests that it is given, and fails the test if the connection does.
type Client struct {
	net.Conn
	// ID is the client id of the requests to come.
	ID string

	t      testing.TB
	lastID int32
	sent   []sentRequest
}

type sentRequest struct {
	id  int32
	req kmsg.Request
}

// Dial connects a client, which is closed when the test ends.
func Dial(t testing.TB, address string) *Client {
	t.Helper()
	return DialOn(t, Loopback, address)
}

// DialOn is Dial on a given network.
func DialOn(t testing.TB, network socket.Network, address string) *Client {
	t.Helper()
	conn, err := network.DialContext(t.Context(), "tcp", address)
	Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return &Client{Conn: conn, ID: "test-client", t: t}
}

// Send writes requests in one go, without waiting for their responses. It returns the bytes written.
func (c *Client) Send(requests ...kmsg.Request) []byte {
	c.t.Helper()
	var frames []byte
	for _, req := range requests {
		c.lastID++
		frames = append(frames, kmsg.NewRequestFormatter(kmsg.FormatterClientID(c.ID)).AppendRequest(nil, req, c.lastID)...)
		if produce, ok := req.(*kmsg.ProduceRequest); !ok || produce.Acks != 0 {
			c.sent = append(c.sent, sentRequest{c.lastID, req})
		}
	}
	c.SendRaw(frames)
	return frames
}

// SendRaw writes bytes.
func (c *Client) SendRaw(data []byte) {
	c.t.Helper()
	_ = c.SetWriteDeadline(time.Now().Add(Patience))
	_, err := c.Write(data)
	Must(c.t, err)
}

// ReceiveRaw reads a frame, and returns it without its length.
func (c *Client) ReceiveRaw() []byte {
	c.t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(Patience))
	frame, err := ReadFrame(c)
	Must(c.t, err)
	return frame
}

// Receive reads the response to the oldest request that awaits one.
func (c *Client) Receive() kmsg.Response {
	c.t.Helper()
	sent := c.sent[0]
	c.sent = c.sent[1:]
	r := kbin.Reader{Src: c.ReceiveRaw()}
	if id := r.Int32(); id != sent.id {
		c.t.Fatalf("got the response to request %d, want that to %d", id, sent.id)
	}
	resp := sent.req.ResponseKind()
	if resp.IsFlexible() && resp.Key() != kmsg.ApiVersions.Int16() {
		kmsg.SkipTags(&r)
	}
	Must(c.t, resp.ReadFrom(r.Src))
	return resp
}

// Ask sends a request and returns its response.
func Ask[R kmsg.Response](c *Client, req kmsg.Request) R {
	c.t.Helper()
	c.Send(req)
	return Receive[R](c)
}

// Receive is Client.Receive for a response whose type is known.
func Receive[R kmsg.Response](c *Client) R {
	c.t.Helper()
	resp, ok := c.Receive().(R)
	if !ok {
		c.t.Fatalf("the next response is not a %T", resp)
	}
	return resp
}

// Response reads the response to a Produce request for one partition.
func (c *Client) Response() Response {
	c.t.Helper()
	resp := Receive[*kmsg.ProduceResponse](c)
	if len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
		c.t.Fatalf("want a response for one partition, got %+v", resp.Topics)
	}
	return resp.Topics[0].Partitions[0]
}

// Produce sends a batch to partition 0 with acks=all, and returns the response.
func (c *Client) Produce(topic string, batch Batch) Response {
	c.t.Helper()
	c.Send(Produce(topic, batch))
	return c.Response()
}

// WantClosed fails the test unless the peer closes the connection without writing anything more.
func (c *Client) WantClosed() {
	c.t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(Patience))
	if n, err := io.Copy(io.Discard, c.Conn); n > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Fatalf("want the connection closed, got %d bytes and %v", n, err)
	}
}

// WantNoResponse fails the test if a response is waiting to be read. It is for a synctest bubble.
func (c *Client) WantNoResponse() {
	c.t.Helper()
	_ = c.SetReadDeadline(time.Now().Add(time.Millisecond))
	if _, err := c.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Fatalf("want no response yet, got one or the error %v", err)
	}
}

// Produce returns a request with acks=all that gives batch i to partition i, at a version that fits the first.
func Produce(topic string, batches ...Batch) *kmsg.ProduceRequest {
	req := &kmsg.ProduceRequest{Version: []int16{1, 2, 7}[batches[0].Magic], Acks: -1, TimeoutMillis: 30000}
	req.Topics = []kmsg.ProduceRequestTopic{{Topic: topic}}
	for i, batch := range batches {
		req.Topics[0].Partitions = append(req.Topics[0].Partitions, kmsg.ProduceRequestTopicPartition{Partition: int32(i), Records: batch.Encode()})
	}
	return req
}

// ReadFrame reads a frame, and returns it without its length.
func ReadFrame(r io.Reader) ([]byte, error) {
	var length [4]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return nil, err
	}
	frame := make([]byte, binary.BigEndian.Uint32(length[:]))
	_, err := io.ReadFull(r, frame)
	return frame, err
}

// WantCode fails the test unless a response has the given error, or none if that is nil.
func WantCode(t testing.TB, response Response, want *kerr.Error) {
	t.Helper()
	if got := kerr.TypedErrorForCode(response.ErrorCode); got != want {
		message := ""
		if response.ErrorMessage != nil {
			message = *response.ErrorMessage
		}
		t.Fatalf("got the error %v (%s), want %v", got, message, want)
	}
}
