package protocol_test

import (
	"encoding/base64"
	"strings"
	"testing"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

func TestSASLUserIsKnownOnlyOnceItIsAccepted(t *testing.T) {
	const failed = "an error code"
	jwt := "e30." + base64.RawURLEncoding.EncodeToString([]byte(`{"sub":"app"}`)) + ".secret"
	for _, c := range []struct {
		name, mechanism string
		messages        []string // the client's and the broker's, in turn
		user            string
	}{
		{"accepted", "PLAIN", []string{"other\x00app\x00secret", ""}, "app"},
		{"rejected", "PLAIN", []string{"\x00app\x00secret", failed}, ""},
		{"a field is missing", "PLAIN", []string{"app\x00secret", ""}, ""},
		{"a long name", "PLAIN", []string{"\x00" + strings.Repeat("a", 999) + "\x00secret", ""}, strings.Repeat("a", 255)},
		{"accepted", "SCRAM-SHA-256", []string{"n,,n=a=2Cb=3D,r=nonce", "r=nonce", "p=proof", "v=signature"}, "a,b="},
		{"half done", "SCRAM-SHA-512", []string{"n,,n=app,r=nonce", "v=nonce"}, ""},
		{"rejected", "SCRAM-SHA-512", []string{"n,,n=app,r=nonce", "r=nonce", "p=proof", failed}, ""},
		{"rejected in a message", "SCRAM-SHA-512", []string{"n,,n=app,r=nonce", "r=nonce", "p=proof", "e=invalid-proof"}, ""},
		{"a delegation token", "SCRAM-SHA-256", []string{"n,,n=id,r=nonce,tokenauth=true", "r=nonce", "p=proof", "v=signature"}, ""},
		{"a JWT", "OAUTHBEARER", []string{"n,,\x01auth=Bearer " + jwt + "\x01\x01", ""}, "app"},
		{"an authzid", "OAUTHBEARER", []string{"n,a=app,\x01auth=Bearer secret\x01\x01", ""}, "app"},
		{"an opaque token", "OAUTHBEARER", []string{"n,,\x01auth=Bearer a.secret.token\x01\x01", ""}, ""},
		{"rejected", "OAUTHBEARER", []string{"n,,\x01auth=Bearer " + jwt + "\x01\x01", `{"status":"invalid_token"}`, "\x01", ""}, ""},
		{"another mechanism", "GSSAPI", []string{"\x00app\x00secret", ""}, ""},
	} {
		var exchange protocol.SASLExchange
		exchange.Handshake(c.mechanism)
		user := ""
		for i := 0; i < len(c.messages); i += 2 {
			exchange.Request([]byte(c.messages[i]))
			response, isError := strings.CutPrefix(c.messages[i+1], failed)
			user += exchange.Response([]byte(response), !isError)
		}
		k.Equal(t, c.mechanism+", "+c.name, user, c.user)
	}
}

func TestSASLResponseIsNotTakenForThatOfALaterAttempt(t *testing.T) {
	var exchange protocol.SASLExchange
	for _, user := range []string{"app", "admin"} {
		exchange.Handshake("PLAIN")
		exchange.Request([]byte("\x00" + user + "\x00secret"))
	}
	k.Equal(t, "the user", exchange.Response(nil, true)+exchange.Response(nil, false), "")
}
