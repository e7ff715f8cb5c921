// Package protocol reads and writes the parts of Kafka's wire format that batchfit needs: headers, version
// negotiation, broker addresses, and record batches in all three formats and every codec. Message bodies are
// left to kmsg. The package does no I/O.
//
// A frame, here, is one whole request or response, its 4-byte length included.
package protocol

import (
	"encoding/binary"
	"fmt"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// RequestHeader is the part of a request header that all APIs share.
type RequestHeader struct {
	Key           kmsg.Key
	Version       int16
	CorrelationID int32
	// ClientID points into the frame. It need not be UTF-8.
	ClientID []byte

	end int // offset in the frame of what follows the client id
}

// ParseRequestHeader reads the header of a request of any API, known or not.
func ParseRequestHeader(frame []byte) (RequestHeader, error) {
	r := kbin.Reader{Src: frame}
	r.Span(4)
	h := RequestHeader{Key: kmsg.Key(r.Int16()), Version: r.Int16(), CorrelationID: r.Int32()}
	if h.Key != kmsg.ControlledShutdown || h.Version != 0 { // the one header without a client id
		if n := r.Int16(); n > 0 {
			h.ClientID = r.Span(int(n))
		}
	}
	if !r.Ok() {
		return h, fmt.Errorf("a request of %d bytes ends inside its header", len(frame))
	}
	if h.Key < 0 || h.Version < 0 {
		return h, fmt.Errorf("a request header has API key %d and version %d; neither may be negative", h.Key, h.Version)
	}
	h.end = len(frame) - len(r.Src)
	return h, nil
}

// ClientSoftware returns the name and version that an ApiVersions request gives (KIP-511), if it does.
func ClientSoftware(frame []byte, h RequestHeader) (name, version string) {
	req := kmsg.ApiVersionsRequest{Version: min(h.Version, MaxVersion(kmsg.ApiVersions))}
	_ = req.ReadFrom(skipTags(frame[h.end:], req.IsFlexible())) // newer versions add fields after these
	return req.ClientSoftwareName, req.ClientSoftwareVersion
}

// SASLMechanism returns the mechanism that a SaslHandshake request names, or "" if the request is malformed.
func SASLMechanism(frame []byte, h RequestHeader) string {
	req := kmsg.SASLHandshakeRequest{Version: h.Version}
	_ = req.ReadFrom(frame[h.end:])
	return req.Mechanism
}

// DecodeEndTxn returns an EndTxn request as far as it can be read. The transactional id and producer id come first
// in every version.
func DecodeEndTxn(frame []byte, h RequestHeader) kmsg.EndTxnRequest {
	req := kmsg.EndTxnRequest{Version: min(h.Version, kmsg.EndTxn.Request().MaxVersion())}
	_ = req.ReadFrom(skipTags(frame[h.end:], req.IsFlexible()))
	return req
}

// AppendRequest appends a frame made of an encoded header and req.
func AppendRequest(dst, header []byte, req kmsg.Request) []byte {
	start := len(dst)
	dst = append(append(dst, 0, 0, 0, 0), header...)
	return closeFrame(req.AppendTo(dst), start)
}

// DecodeResponse decodes frame into resp, whose version must be set. Byte slices in resp point into the frame.
func DecodeResponse(frame []byte, resp kmsg.Response) error {
	if len(frame) < 8 || resp.ReadFrom(skipTags(frame[8:], hasHeaderTags(resp))) != nil {
		return fmt.Errorf("a %s v%d response of %d bytes ends before its contents do",
			kmsg.NameForKey(resp.Key()), resp.GetVersion(), len(frame))
	}
	return nil
}

// AppendResponse appends resp as a frame.
func AppendResponse(dst []byte, correlationID int32, resp kmsg.Response) []byte {
	start := len(dst)
	dst = kbin.AppendInt32(append(dst, 0, 0, 0, 0), correlationID)
	if hasHeaderTags(resp) {
		dst = append(dst, 0)
	}
	return closeFrame(resp.AppendTo(dst), start)
}

// hasHeaderTags is false for every ApiVersions response, so that any client can read its error code (KIP-511).
func hasHeaderTags(resp kmsg.Response) bool {
	return resp.IsFlexible() && resp.Key() != kmsg.ApiVersions.Int16()
}

// skipTags returns what follows a header's tagged fields, or nothing if they are cut off.
func skipTags(src []byte, present bool) []byte {
	if !present {
		return src
	}
	if len(src) > 0 && src[0] == 0 { // no tags: spare the allocation of a Reader that escapes
		return src[1:]
	}
	r := kbin.Reader{Src: src}
	kmsg.SkipTags(&r)
	return r.Src
}

func closeFrame(dst []byte, start int) []byte {
	binary.BigEndian.PutUint32(dst[start:], uint32(len(dst)-start-4))
	return dst
}
