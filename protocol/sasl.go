package protocol

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// maxSASLMessage is the longest message in which a user is sought. Its sender has not authenticated yet.
const maxSASLMessage = 64 << 10

// SASLRoundTrips returns how many messages a client sends to authenticate, or 0 if the mechanism does not fix that.
func SASLRoundTrips(mechanism string) int {
	switch mechanism {
	case "PLAIN", "OAUTHBEARER":
		return 1
	case "SCRAM-SHA-256", "SCRAM-SHA-512":
		return 2
	}
	return 0
}

// SASLExchange follows the SASL messages of one connection, to learn its user. It keeps nothing else of them. The zero
// value is ready.
type SASLExchange struct {
	mechanism, claimed string
	// These count the connection's messages, so that a response is never taken for that of a later attempt. The current
	// attempt runs from the first to the last.
	sent, responded, first, last int
}

// Handshake starts an attempt to authenticate.
func (e *SASLExchange) Handshake(mechanism string) {
	e.mechanism, e.claimed, e.first, e.last = "", "", 0, 0
	if trips := SASLRoundTrips(mechanism); trips > 0 {
		e.mechanism, e.first, e.last = mechanism, e.sent+1, e.sent+trips
	}
}

// Request takes the client's next message.
func (e *SASLExchange) Request(message []byte) {
	const maxUser = 255
	if e.sent++; e.sent == e.first && len(message) <= maxSASLMessage {
		user := claimedUser(e.mechanism, message)
		e.claimed = string(user[:min(len(user), maxUser)])
	}
}

// Response takes the broker's next message, which is ok if it came without an error code. It returns the user if that
// message accepts the authentication, and otherwise "".
func (e *SASLExchange) Response(message []byte, ok bool) (user string) {
	if e.responded++; !ok && e.responded >= e.first {
		e.claimed = ""
	}
	// OAUTHBEARER rejects a token in a message without an error code (RFC 7628, 3.2.2), and SCRAM may (RFC 5802, 7).
	accepts := len(message) == 0
	if e.last > e.first {
		accepts = bytes.HasPrefix(message, []byte("v="))
	}
	if e.responded != e.last || !accepts {
		return ""
	}
	return e.claimed
}

// SASLRequestMessage returns the message in a SaslAuthenticate request, or nil if that is malformed.
func SASLRequestMessage(frame []byte, h RequestHeader) []byte {
	req := kmsg.SASLAuthenticateRequest{Version: h.Version}
	if len(frame) > maxSASLMessage || req.ReadFrom(skipTags(frame[h.end:], req.IsFlexible())) != nil {
		return nil
	}
	return req.SASLAuthBytes
}

// SASLResponseMessage returns the message in a SaslAuthenticate response, and whether that has no error.
func SASLResponseMessage(frame []byte, version int16) (message []byte, ok bool) {
	resp := kmsg.SASLAuthenticateResponse{Version: version}
	err := DecodeResponse(frame, &resp)
	return resp.SASLAuthBytes, err == nil && resp.ErrorCode == 0
}

// claimedUser returns the user in a client's first message, or nothing unless that has the mechanism's form.
func claimedUser(mechanism string, message []byte) []byte {
	switch mechanism {
	case "PLAIN": // authzid, user and password (RFC 4616)
		if fields := bytes.SplitN(message, []byte{0}, 4); len(fields) == 3 {
			return fields[1]
		}
		return nil
	case "OAUTHBEARER":
		return oauthUser(message)
	}
	fields := bytes.SplitN(message, []byte(","), 4)                             // channel binding, authzid, user and the rest (RFC 5802)
	if len(fields) < 4 || bytes.Contains(fields[3], []byte("tokenauth=true")) { // a delegation token's id is no user (KIP-48)
		return nil
	}
	return saslName(fields[2], "n=")
}

// oauthUser returns the authzid, which a broker checks against the token, or else the subject if the token is a JWT.
func oauthUser(message []byte) []byte {
	header, pairs, _ := bytes.Cut(message, []byte{1})
	if fields := bytes.SplitN(header, []byte(","), 3); len(fields) == 3 && len(fields[1]) > 0 {
		return saslName(fields[1], "a=")
	}
	for pair := range bytes.SplitSeq(pairs, []byte{1}) {
		if parts := bytes.SplitN(pair, []byte("."), 4); bytes.HasPrefix(pair, []byte("auth=")) && len(parts) == 3 {
			var claims struct {
				Subject string `json:"sub"`
			}
			payload, err := base64.RawURLEncoding.AppendDecode(nil, bytes.TrimRight(parts[1], "="))
			if err == nil && json.Unmarshal(payload, &claims) == nil {
				return []byte(claims.Subject)
			}
		}
	}
	return nil
}

var saslNameEscapes = strings.NewReplacer("=2C", ",", "=3D", "=")

func saslName(field []byte, prefix string) []byte {
	name, found := bytes.CutPrefix(field, []byte(prefix))
	if !found {
		return nil
	}
	return []byte(saslNameEscapes.Replace(string(name)))
}

// IsGSSToken reports whether a frame, or its first 14 bytes, starts a Kerberos exchange (RFC 4121, 4.1). Kafka 0.9's clients
// send that with no SaslHandshake before it.
func IsGSSToken(frame []byte) bool {
	const application0, oidStart = 0x60, "\x06\x09\x2a\x86\x48"
	return len(frame) >= 14 && frame[4] == application0 && bytes.Contains(frame[5:14], []byte(oidStart))
}
