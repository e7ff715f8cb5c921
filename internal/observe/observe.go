// Package observe describes each batch once. Metrics and logs both read that description, so they agree.
package observe

import (
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/protocol"
)

// Outcome is what became of a batch. Its values are metric labels.
type Outcome string

// The outcomes.
const (
	Fit          Outcome = "fit"          // within the limit, and forwarded as it was
	Split        Outcome = "split"        // too large, and sent in pieces
	Flagged      Outcome = "flagged"      // too large, and forwarded as it was
	Rejected     Outcome = "rejected"     // too large, and rejected without being sent
	Unsplittable Outcome = "unsplittable" // too large, and cutting could not help
	Compressed   Outcome = "compressed"   // too large, and sent as one compressed batch
	Offloaded    Outcome = "offloaded"    // too large, and sent with a stub for each record that is too large even alone
	Ended        Outcome = "ended"        // too large, and given a final error since it kept coming back
	Unsent       Outcome = "unsent"       // too large, and its connection ended before anything of it was sent
	Regrouped    Outcome = "regrouped"    // within the limit, but its request was not, and went as several
	Bridged      Outcome = "bridged"      // within the limit, and converted from an old format
)

// Outcomes lists them all.
var Outcomes = []Outcome{Fit, Split, Flagged, Rejected, Unsplittable, Compressed, Ended, Unsent, Regrouped, Bridged, Offloaded}

// Oversized reports whether a batch with this outcome was too large.
func (o Outcome) Oversized() bool { return o != Fit && o != Regrouped && o != Bridged }

// Client is who sends requests. Software and its version are as the client gives them (KIP-511), if it does. User is its
// SASL user, where the mechanism shows that.
type Client struct{ ID, Host, User, Software, SoftwareVersion string }

// Batch is one partition's batch in one Produce request. It holds nothing of the records' contents.
type Batch struct {
	Time      time.Time
	ClientID  string
	Client    string // the client's address
	Host      string // without its port
	User      string // its SASL user, if that is visible
	Topic     string
	Partition int32
	Acks      int16
	Magic     int8
	Codec     protocol.Codec
	// CompressedWith is the codec that the proxy applied, if any.
	CompressedWith protocol.Codec

	// StoredCodec is the codec with which the topic stores the batch.
	StoredCodec               protocol.Codec
	Idempotent, Transactional bool

	// SentBytes and Checksum identify a batch that is sent again.
	SentBytes int
	Checksum  uint32
	Origin    Origin
	// Bytes is the size as the broker counts it.
	Bytes   int
	Records int
	// LargestRecord is the uncompressed size of the record at LargestIndex. It is 0 for a batch that fits,
	// which is not opened to find out.
	LargestRecord, LargestIndex int
	// UnfitRecord, unless 0, is the size of the record at UnfitIndex, which is over the limit even alone.
	UnfitRecord, UnfitIndex int
	Unfit                   protocol.Outline
	Alone                   AloneSizes
	// Invalid, unless 0, is the error that the records of an oversized batch would get even in one that fits.
	Invalid int16
	Offload Offload

	Limit       int
	LimitSource limits.Source
	// Accepted is the largest size that the broker is known to accept.
	Accepted int
	// TopicLimit and TopicSource are the broker's own limit. They differ from the above where the operator's is lower.
	TopicLimit  int
	TopicSource limits.Source
	// Configs is nil if the topic's could not be read.
	Configs *limits.Configs
	// OverOperatorLimitOnly is true if the broker is not known to reject a batch that is over --limit.
	OverOperatorLimitOnly bool
	// InLongRequest is true if its request, as the client sent it, was over --max-request-size.
	InLongRequest bool

	// SplitMode is true if the mode for the batch was split.
	SplitMode bool
	Outcome   Outcome
	// Cause says why a batch is Unsplittable.
	Cause string
	// Pieces counts the stored pieces of a split batch. Interleaved is true if other records came between them.
	Pieces      int
	Interleaved bool
	// StoredRecords counts the first records of a batch that were stored before it failed.
	StoredRecords int
	// FailedBefore is true if the same records have failed before. The diagnosis sets it.
	FailedBefore bool
	// Recovered is true of a retry whose records, or the first of them, were found to be stored already.
	Recovered bool
	// Error is the code that the client was given, or would have been given with acks above 0.
	Error int16
	// NoResponse is true if the connection ended before the batch's fate was known.
	NoResponse bool
	// BrokerErrors are the broker's own errors for the batch and its pieces, including those that the client never saw.
	BrokerErrors []int16
	// OverDecompressionLimit is true if the batch had to be opened, and is over --max-decompressed.
	OverDecompressionLimit bool
}

// Origin identifies records that their client sends again in another batch.
type Origin struct {
	ProducerID, MaxTimestamp int64
	Sequence                 int32
	Epoch                    int16
}

// OverRequestLimit reports whether the batch's limit is what --max-request-size leaves for it.
func (b *Batch) OverRequestLimit() bool { return b.LimitSource == limits.SourceRequest }

// Describe fills in what a measured batch tells of itself.
func (b *Batch) Describe(header *protocol.Batch, data []byte, size limits.Size, limit *limits.Limit) {
	b.Magic, b.Codec, b.StoredCodec, b.Records = header.Magic, header.Codec, limit.Configs.StoredCodec(header.Codec), header.Count
	b.Idempotent, b.Transactional = header.ProducerID >= 0, header.Transactional
	b.SentBytes, b.Checksum, b.Bytes = len(data), header.CRC, size.Bytes
	b.Origin = Origin{header.ProducerID, header.MaxTimestamp, header.Sequence, header.ProducerEpoch}
	b.Limit, b.LimitSource, b.Accepted = limit.Bytes, limit.Source, limit.Safe
	b.TopicLimit, b.TopicSource, b.Configs = limit.Bytes, limit.Source, limit.Configs
	b.OverOperatorLimitOnly = size.Bytes > limit.Cap && size.Bytes < limit.Rejected
}

// Fault is a kind of trouble that ends a connection. Its values are metric labels.
type Fault string

// The faults.
const (
	BadRequest             Fault = "bad_request"
	BadResponse            Fault = "bad_response"
	BrokerUnreachable      Fault = "broker_unreachable"
	BrokerClosed           Fault = "broker_closed"
	BrokerStalled          Fault = "broker_stalled"
	ClientStalled          Fault = "client_stalled"
	TLSFailed              Fault = "tls_failed"
	AuthenticationFailed   Fault = "sign_in_failed"
	RequestTooLarge        Fault = "request_too_large"
	LegacyProduce          Fault = "legacy_produce"
	AnotherCluster         Fault = "another_cluster"
	TooManyConnections     Fault = "too_many_connections"
	ResponseNotHeld        Fault = "response_not_held"
	ClientAuthentication   Fault = "client_authentication_failed"
	ProxyProtocol          Fault = "proxy_protocol"
	NotAllowed             Fault = "not_allowed"
	NotRedirected          Fault = "not_redirected"
	DestinationUnreachable Fault = "destination_unreachable"
	Loop                   Fault = "loop"
	// DecompressionLimit alone does not end its connection: the batch is sent whole, and the broker decides.
	DecompressionLimit Fault = "decompression_limit"
	AcceptFailed       Fault = "accept_failed"
	Internal           Fault = "internal"
)

// Passage is what a redirected connection carries that passes unread. Its values are metric labels.
type Passage string

// The passages.
const (
	PassedTLS   Passage = "tls"
	PassedKafka Passage = "kafka"
	PassedOther Passage = "other"
)

// ErrorName returns Kafka's name for an error code other than 0.
func ErrorName(code int16) string { return kerr.TypedErrorForCode(code).Message }

// MaxText is how many bytes of a user's text are kept.
const MaxText = 255

// Text makes a user's text, such as a client id, valid UTF-8 of bounded length.
func Text(s string) string {
	if len(s) > MaxText {
		s = s[:MaxText]
	}
	if utf8.ValidString(s) {
		return s
	}
	return strings.ToValidUTF8(s, "\uFFFD")
}

// Printable returns a user's text in a form that cannot steer a terminal or break a table.
func Printable(s string) string {
	if s == "" || strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) || !utf8.ValidString(s) {
		return strconv.Quote(s)
	}
	return s
}
