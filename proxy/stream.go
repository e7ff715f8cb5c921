package proxy

import (
	"fmt"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/frame"
	"github.com/batchfit/batchfit/protocol"
)

const (
	// streamFrom is the length from which an answer is passed on as it arrives, if it can be.
	streamFrom = 64 << 10
	// maxFetchTags is far more than the addresses of every broker take.
	maxFetchTags = 1 << 20
)

// streams reports whether the answer to r can be passed on without being held whole.
func (r *request) streams() bool {
	return !r.own && r.produce == nil && r.key != kmsg.ApiVersions && (r.key == kmsg.Fetch || !protocol.CarriesAddresses(r.key, r.version))
}

// stream passes the next answer to the client as it arrives.
func (c *conn) stream(r *request, frames *frame.Reader, length int) error {
	c.writeToClient(nil)
	c.stalls.stream.begin()
	relay := frames.Relay(c.client, length)
	if protocol.CarriesAddresses(r.key, r.version) {
		protocol.PassFetchBody(&relay)
		switch tags := relay.Left(); {
		case !relay.Ok() || tags == 1: // only their count of 0
		case tags > maxFetchTags:
			return fmt.Errorf("%w: a Fetch response ends in %d bytes of tagged fields", frame.ErrMalformed, tags)
		default:
			relay.Edit(func(tags []byte) error {
				if err := protocol.RewriteFetchTags(tags, r.version, func(resp *kmsg.FetchResponse) { c.proxy.cluster.Redirect(resp, c.host) }); err != nil {
					return fmt.Errorf("%w: %w", frame.ErrMalformed, err)
				}
				return nil
			})
		}
	}
	if err := relay.Close(); err != nil {
		return err
	}
	c.stalls.stream.end()
	return nil
}
